#include "examples/diffusion/pipeline.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "dt/rehearsal.h"

namespace dt::examples {
namespace {

std::string mask_name(const TextEncoder& encoder) {
  return encoder.tokenizer_name + " mask";
}

} // namespace

Pipeline::Pipeline(const RunContext& run, const FamilyOptions& family)
    : run_(run),
      family_(run.source.family().open(run.source, family)),
      vae_(build_empty<diffusion::Vae>(family_->vae.model.options())) {
  require_side("resolution", run_.options.resolution);
  for (const std::string& note : run_.source.take_notes()) {
    run_.console.say("note: " + note);
  }
  if (family.sampling_steps > 0 && family_->wants_empty_prompt) {
    empty_caption_ = add_caption("");
  }
}

void Pipeline::require_side(const std::string& flag, int side) const {
  const int multiple = family_->side_multiple;
  if (side % multiple != 0) {
    Flags::refuse(flag, fmt::format("must be a multiple of {} for this model, such as {}, not {}.", multiple,
                                    (side / multiple + 1) * multiple, side));
  }
}

std::vector<std::int64_t> Pipeline::latent_shape(Size size) const {
  const diffusion::VaeOptions& vae = vae_.options();
  return {vae.latent_channels, size.height / vae.downscale(), size.width / vae.downscale()};
}

CheckOptions Pipeline::check_options() const {
  const TrainingOptions& training = run_.options.training;
  return {.threads = training.loader_threads,
          .cache_dir = training.cache_dir,
          .output_dir = training.output_dir,
          .background = run_.options.background};
}

void Pipeline::note_poor_framings(const std::vector<FramedImage>& images) const {
  constexpr std::size_t kMostNoted = 10;
  std::set<std::string> lines;
  for (const auto& [image, framing] : images) {
    const Size size = image->size();
    const double zoom = 1.0 * framing.scaled.width / size.width;
    const double kept = 1.0 * framing.size.width / framing.scaled.width * framing.size.height / framing.scaled.height;
    if (zoom > 2 || kept < 0.5) {
      lines.insert(fmt::format("{}, of {} x {}{}{}", image->name(), size.width, size.height,
                               zoom > 2 ? fmt::format(", is enlarged {:.1f} times", zoom) : "",
                               kept < 0.5 ? fmt::format(", keeps {:.2g}% of its area", 100 * kept) : ""));
    }
  }
  if (!lines.empty() && !rehearsing()) {
    run_.console.say(fmt::format(
        "note: {} of the images are much enlarged, which teaches blur, or much cropped. Replace them, lower "
        "--resolution, or keep their proportions with --enable_bucket:{}",
        lines.size(),
        indented_list({lines.begin(), lines.end()}, kMostNoted,
                      run_.options.training.output_dir / "enlarged_or_cropped.txt", run_.engine.local_rank() == 0)));
  }
}

std::size_t Pipeline::add_captions(const std::vector<std::string>& captions) {
  captions_.insert(captions_.end(), captions.begin(), captions.end());
  return captions_.size() - captions.size();
}

void Pipeline::note_long_captions() const {
  // FLUX reads a whole caption through T5, and only a summary through CLIP.
  const TextEncoder& last = family_->text_encoders.back();
  const std::set<std::string_view> distinct(captions_.begin(), captions_.end());
  const auto cut = std::ranges::count_if(
      distinct, [&](std::string_view caption) { return last.tokenizer->count(caption) > last.length; });
  if (cut > 0) {
    run_.console.say(fmt::format("note: captions are cut to {}{} tokens. That shortens {} of {}.",
                                 last.clip ? "CLIP's " : "--max_sequence_length, ", last.length, cut, distinct.size()));
  }
}

/// Gives what frozen text encoders and VAEs compute in: the run's type, but fp32 for fp16, in which T5 and SDXL's VAE
/// overflow.
at::ScalarType Pipeline::encoder_dtype() const {
  return run_.engine.dtype() == at::kHalf ? at::kFloat : run_.engine.dtype();
}

Entries Pipeline::encode_images(const std::vector<FramedImage>& images, const MemoryChoices& fit) const {
  const Component<diffusion::Vae>& vae = family_->vae;
  const at::ScalarType dtype = encoder_dtype();
  const std::int64_t side = run_.options.resolution / vae.model.options().downscale();
  Encoding encoding{
      .noun = "image",
      .models = {{vae.model.module(), {.weights = vae.weights, .dtype = dtype}}},
      .prepare =
          [&](std::size_t i) {
            return Tensors{{"pixels", to_tensor(images[i].image->load(images[i].framing, run_.options.filter))}};
          },
      .encode =
          [&](const Tensors& batch) {
            return Tensors{{"moments", vae.model.encode(batch.at("pixels"), fit.encode_tile)}};
          },
      .batch_size = static_cast<std::size_t>(fit.encoder_batch),
      .entry_bytes = bytes_of(2 * vae.model.options().latent_channels * side * side, dtype)};
  for (const auto& [image, framing] : images) {
    encoding.inputs.push_back(image->key(framing, run_.options.filter));
    encoding.sizes.push_back(framing.size);
  }
  const std::string recipe = fmt::format("{} {} {}", vae.digest(), c10::toString(dtype), fit.encode_tile);
  return encode_all(run_.engine, run_.console, Cache(run_.options.training.cache_dir, "latents", recipe), encoding,
                    run_.options.training.loader_threads);
}

void Pipeline::encode_captions(const MemoryChoices& fit) {
  const at::ScalarType dtype = encoder_dtype();
  Encoding encoding{.noun = "caption",
                    .prepare = [this](std::size_t i) { return tokenize(i, /*cached=*/true); },
                    .encode = [this](const Tensors& batch) { return embed(batch, /*cached=*/true); },
                    .batch_size = static_cast<std::size_t>(fit.encoder_batch)};
  std::string recipe = fmt::format("{} {}", c10::toString(dtype), run_.options.text.attention_mask);
  for (const TextEncoder& encoder : family_->text_encoders) {
    if (is_cached(encoder)) {
      encoding.models.push_back({encoder.part.model.module(), {.weights = encoder.part.weights, .dtype = dtype}});
      encoding.entry_bytes += bytes_of(encoder.output_size, dtype);
      recipe += fmt::format(" {} {} {} {}", encoder.part.name,
                            run_.source.part(encoder.part.name).digest(encoder.part.weights),
                            run_.source.part(encoder.tokenizer_name).digest(), encoder.length);
    }
  }
  if (!encoding.models.empty()) {
    // The family decides which of an encoder's outputs are kept.
    recipe += fmt::format(" {}", run_.source.family().id);
    std::ranges::transform(captions_, std::back_inserter(encoding.inputs), digest_of);
    texts_ = encode_all(run_.engine, run_.console, Cache(run_.options.training.cache_dir, "text", recipe), encoding,
                        run_.options.training.loader_threads);
  }
}

Tensors Pipeline::tokenize(std::size_t caption, bool cached) const {
  Tensors row;
  for (const TextEncoder& encoder : family_->text_encoders) {
    if (is_cached(encoder) != cached) {
      continue;
    }
    row[encoder.tokenizer_name] = at::tensor(encoder.tokenizer->encode(captions_[caption], encoder.length), at::kLong);
    if (run_.options.text.attention_mask) {
      std::vector<std::int64_t> mask(encoder.tokenizer->count(captions_[caption]), 1);
      mask.resize(encoder.length);
      row[mask_name(encoder)] = at::tensor(mask, at::kLong);
    }
  }
  return row;
}

Tensors Pipeline::embed(const Tensors& batch, bool cached) const {
  Tensors outputs;
  for (const TextEncoder& encoder : family_->text_encoders) {
    if (is_cached(encoder) == cached) {
      const at::Tensor mask = run_.options.text.attention_mask ? batch.at(mask_name(encoder)) : at::Tensor();
      outputs.merge(encoder.run(batch.at(encoder.tokenizer_name), mask));
    }
  }
  return outputs;
}

Tensors Pipeline::text(std::size_t caption) const {
  Tensors row = tokenize(caption, /*cached=*/false);
  if (texts_) {
    row.merge(texts_(caption));
  }
  return row;
}

void Pipeline::finish_text(Tensors& batch) const {
  batch.merge(embed(batch, /*cached=*/false));
}

void Pipeline::load_vae(const MemoryChoices& fit) {
  fit_ = fit;
  run_.engine.manage(vae_.module(), {.weights = family_->vae.weights, .dtype = encoder_dtype()});
}

void Pipeline::release_vae() {
  run_.engine.release(vae_.module());
}

at::Tensor Pipeline::moments(const at::Tensor& pixels) const {
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> parts = pixels.split(fit_.encoder_batch);
  for (at::Tensor& part : parts) {
    part = vae_.encode(part, fit_.encode_tile);
  }
  return at::cat(parts);
}

at::Tensor Pipeline::latents(const at::Tensor& moments, const at::Tensor& noise) const {
  return diffusion::normalize_latents(diffusion::sample_latents(moments.to(at::kFloat), noise), vae_.options());
}

at::Tensor Pipeline::draw_latents(const Tensors& entry, Noise& source) const {
  const at::Tensor stored = entry.at("moments").unsqueeze(0);
  return latents(stored, source.normal({1, stored.size(1) / 2, stored.size(2), stored.size(3)})).squeeze(0);
}

at::Tensor Pipeline::sample(const std::vector<Tensors>& rows, std::span<Noise> sources, std::int64_t steps,
                            const std::function<void()>& pause) const {
  const auto on_device = [&](const std::vector<Tensors>& texts) {
    Tensors batch = upload(stack(texts), run_.engine.device());
    finish_text(batch);
    return batch;
  };
  const std::vector<std::int64_t> shape = latent_shape({run_.options.resolution, run_.options.resolution});
  const auto noise = [&] {
    std::vector<at::Tensor> draws;
    for (Noise& source : sources) {
      draws.push_back(source.normal(shape));
    }
    return upload(at::stack(draws), run_.engine.device());
  };
  return family_->sample(
      {.batch = on_device(rows),
       .empty = empty_caption_ ? on_device(std::vector(rows.size(), text(*empty_caption_))) : Tensors(),
       .noise = noise,
       .resolution = run_.options.resolution,
       .steps = steps,
       .pause = pause});
}

at::Tensor Pipeline::decode(const at::Tensor& latents) const {
  return vae_.decode(diffusion::denormalize_latents(latents, vae_.options()), fit_.decode_tile).squeeze(0);
}

at::Tensor DiffusionTask::sample(std::span<const ImageRequest> images, std::int64_t steps,
                                 const std::function<void()>& pause) const {
  std::vector<Tensors> rows;
  std::vector<Noise> sources;
  for (const auto& [prompt, seed] : images) {
    rows.push_back(prompt_row(prompt, sources.emplace_back(seed)));
  }
  return pipeline_.sample(rows, sources, steps, pause);
}

} // namespace dt::examples
