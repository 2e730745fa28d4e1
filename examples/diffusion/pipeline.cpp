#include "examples/diffusion/pipeline.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "dt/rehearsal.h"
#include "examples/support/random.h"

namespace dt::examples {
namespace {

// This stream of a draw's seed varies its caption.
constexpr std::uint64_t kCaptionStream = 7;

/// Gives 1 for each token of a caption's chunks, and 0 for their padding.
at::Tensor attention_mask(const TextEncoder& encoder, const std::string& caption) {
  const std::int64_t tokens = encoder.tokenizer->count(caption) - 2;
  std::vector<std::int64_t> mask;
  for (std::int64_t chunk = 0; chunk < encoder.chunks; ++chunk) {
    mask.insert(mask.end(), std::max<std::int64_t>(tokens - (chunk * (encoder.length - 2)), 0) + 2, 1);
    mask.resize((chunk + 1) * encoder.length);
  }
  return at::tensor(mask, at::kLong);
}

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
  if (family.sampling_steps > 0 && (family.negative_prompt || family_->wants_empty_prompt)) {
    negative_prompt_ = add_caption(family.negative_prompt.value_or(""));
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

std::size_t Pipeline::add_trained_captions(const std::vector<std::string>& captions) {
  const CaptionOptions& options = run_.options.captions;
  if (options.dropout > 0 && !empty_caption_) {
    empty_caption_ = add_caption("");
  }
  for (const std::string& caption : captions) {
    captions_vary_ = captions_vary_ || caption_varies(caption, options);
  }
  return add_captions(captions);
}

void Pipeline::note_captions() const {
  if (rehearsing()) { // Nobody reads what a rehearsal says, and tokenizing every caption takes time.
    return;
  }
  const CaptionOptions& options = run_.options.captions;
  if ((options.shuffle || options.tag_dropout > 0) && !captions_vary_) {
    run_.console.say(fmt::format("note: --{} has no effect: no caption has enough tags, with commas between them.",
                                 options.shuffle ? "shuffle_caption" : "caption_tag_dropout_rate"));
  }
  // FLUX reads a whole caption through T5, and only a summary through CLIP.
  const TextEncoder& last = family_->text_encoders.back();
  const std::int64_t room = last.length - 2;
  const std::int64_t most = (last.chunks * room) + 2;
  const std::set<std::string_view> distinct(captions_.begin(), captions_.end());
  std::size_t cut = 0;
  std::int64_t longest = 0;
  for (const std::string_view caption : distinct) {
    const std::int64_t count = last.tokenizer->count(caption);
    cut += count > most ? 1 : 0;
    longest = std::max(longest, count);
  }
  if (cut > 0) {
    const std::int64_t chunk = kClipLength - 2;
    run_.console.say(fmt::format(
        "note: captions are cut to {} tokens. That shortens {} of {}, and the longest has {}. {}", most, cut,
        distinct.size(), longest,
        last.clip
            ? fmt::format("--tokenizer_max_length {} would keep them whole.", ((longest - 3) / chunk + 1) * chunk + 2)
            : "--max_sequence_length sets the limit, which is 512 at most."));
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
                    .prepare = [this](std::size_t i) { return tokenize(captions_[i], /*cached=*/true); },
                    .encode = [this](const Tensors& batch) { return embed(batch, /*cached=*/true); },
                    .batch_size = static_cast<std::size_t>(fit.encoder_batch)};
  std::string recipe = fmt::format("{} {}", c10::toString(dtype), run_.options.text.attention_mask);
  for (const TextEncoder& encoder : family_->text_encoders) {
    if (is_cached(encoder)) {
      encoding.models.push_back({encoder.part.model.module(), {.weights = encoder.part.weights, .dtype = dtype}});
      encoding.entry_bytes += bytes_of(encoder.output_size, dtype);
      recipe += fmt::format(
          " {} {} {} {}x{}-{}", encoder.part.name, run_.source.part(encoder.part.name).digest(encoder.part.weights),
          run_.source.part(encoder.tokenizer_name).digest(), encoder.chunks, encoder.length, encoder.skipped_layers);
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

Tensors Pipeline::tokenize(const std::string& caption, bool cached) const {
  Tensors row;
  for (const TextEncoder& encoder : family_->text_encoders) {
    if (is_cached(encoder) != cached) {
      continue;
    }
    row[encoder.tokenizer_name] =
        at::tensor(diffusion::encode_in_chunks(*encoder.tokenizer, caption, encoder.length, encoder.chunks), at::kLong);
    if (run_.options.text.attention_mask) {
      row[mask_name(encoder)] = attention_mask(encoder, caption);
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
  Tensors row = tokenize(captions_[caption], /*cached=*/false);
  if (texts_) {
    row.merge(texts_(caption));
  }
  return row;
}

Tensors Pipeline::drawn_text(std::size_t caption, double chance, std::uint64_t seed) const {
  const CaptionOptions& options = run_.options.captions;
  if (chance < options.dropout) {
    return text(*empty_caption_);
  }
  if (!captions_vary_) {
    return text(caption);
  }
  return tokenize(vary_caption(captions_[caption], options, derive_seed(seed, kCaptionStream)), /*cached=*/false);
}

void Pipeline::finish_text(Tensors& batch) const {
  batch.merge(embed(batch, /*cached=*/false));
}

void Pipeline::load_vae(const MemoryChoices& fit) {
  fit_ = fit;
  run_.engine.manage(vae_.module(), {.weights = family_->vae.weights, .dtype = encoder_dtype()});
}

void Pipeline::load_text_encoders() {
  if (!captions_vary_) {
    return;
  }
  run_.console.say("Captions vary, so each step encodes its own, and the text encoders stay loaded.");
  for (const TextEncoder& encoder : family_->text_encoders) {
    if (!learns(encoder)) {
      run_.engine.manage(encoder.part.model.module(), {.weights = encoder.part.weights, .dtype = encoder_dtype()});
    }
  }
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
       .negative = negative_prompt_ ? on_device(std::vector(rows.size(), text(*negative_prompt_))) : Tensors(),
       .noise = noise,
       .resolution = run_.options.resolution,
       .steps = steps,
       .pause = pause});
}

at::Tensor Pipeline::decode(const at::Tensor& latents) const {
  return vae_.decode(diffusion::denormalize_latents(latents, vae_.options()), fit_.decode_tile).squeeze(0);
}

} // namespace dt::examples
