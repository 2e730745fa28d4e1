#include "examples/diffusion/family.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <fmt/format.h>

#include <algorithm>

#include "dt/errors.h"

namespace dt::examples {
namespace {

[[noreturn]] void refuse_part(const Part& part, const char* what, std::int64_t has, std::int64_t wanted) {
  throw InputError(
      fmt::format("the {} in {} does not fit the rest of the model: {} is {}, where {} is needed. Use the parts of "
                  "one text-to-image model.",
                  part.name, part.path.string(), what, has, wanted));
}

/// Counts the chunks of `length` tokens that hold `wanted`, of which the start and end tokens count once.
std::int64_t chunks_for(std::int64_t wanted, std::int64_t length) {
  constexpr std::int64_t kMostChunks = 16;
  const std::int64_t room = std::max<std::int64_t>(length - 2, 1);
  const std::int64_t chunks = std::clamp<std::int64_t>((wanted - 2 + room - 1) / room, 1, kMostChunks);
  if (wanted > length && wanted != (chunks * room) + 2) {
    Flags::refuse("tokenizer_max_length",
                  fmt::format("must be at most {}, or 2 more than up to {} chunks of {}, such as {}. It cannot be {}.",
                              length, kMostChunks, room, (chunks * room) + 2, wanted));
  }
  return chunks;
}

/// Makes one row of each caption's chunks, as kohya's trainers do. The states of the tokens follow each other, between
/// the first chunk's first state and the last chunk's last. A state for the whole caption is the first chunk's.
at::Tensor join_chunks(const at::Tensor& states, std::int64_t chunks) {
  if (chunks == 1) {
    return states;
  }
  const at::Tensor rows = states.unflatten(0, {-1, chunks});
  if (states.dim() == 2) {
    return rows.select(1, 0).contiguous();
  }
  return at::cat(
      {rows.select(1, 0).slice(1, 0, 1), rows.slice(2, 1, -1).flatten(1, 2), rows.select(1, -1).slice(1, -1)}, 1);
}

} // namespace

Family::Family(const ModelSource& source, const FamilyOptions& settings, SavedPart opened_denoiser)
    : vae(source, "vae"),
      denoiser(std::move(opened_denoiser)),
      side_multiple(static_cast<int>(vae.model.options().downscale())),
      options(settings) {
  require_equal(vae.part, "in_channels", vae.model.options().in_channels, 3);
  require_equal(vae.part, "out_channels", vae.model.options().out_channels, 3);
}

void Family::set_recompute(bool recompute) const {
  denoiser.model.set_recompute(recompute);
  if (controlnet) {
    controlnet->model.set_recompute(recompute);
  }
}

Tensors Family::draw(at::IntArrayRef shape, Noise& source, std::optional<double> place) const {
  at::Tensor noise = draw_noise(shape, source);
  if (options.objective.noise_offset != 0) {
    noise = noise.add(source.normal({shape[0], 1, 1}), options.objective.noise_offset);
  }
  const Level drawn = draw_level(source, place);
  return {{"noise", noise},
          {"timestep", at::full({}, drawn.timestep, at::kFloat)},
          {"level", at::full({}, drawn.level, at::kFloat)},
          {"weight", at::full({}, drawn.weight, at::kFloat)}};
}

at::Tensor Family::losses(const Tensors& batch) const {
  const at::Tensor difference = error(batch);
  at::Tensor squares = difference.mul(difference);
  if (const auto mask = batch.find("mask"); mask != batch.end()) {
    squares = squares.mul(mask->second);
  }
  return squares.flatten(1).mean(1).mul(batch.at("weight"));
}

const diffusion::ClipOptions& Family::add_clip(const ModelSource& source, const std::string& part,
                                               const std::string& tokenizer,
                                               Tensors (*select)(const diffusion::ClipOutput&),
                                               std::int64_t skipped_layers) {
  const Component<diffusion::ClipEncoder> clip(source, part);
  const diffusion::ClipOptions& sizes = clip.model.options();
  const std::int64_t most = sizes.max_position_embeddings;
  const std::int64_t wanted = options.text.clip_length.value_or(std::min(kClipLength, most));
  const std::int64_t length = std::min(wanted, most);
  const std::int64_t chunks = chunks_for(wanted, length);
  if (skipped_layers >= sizes.num_hidden_layers) {
    Flags::refuse("clip_skip", fmt::format("must be at most {} for this model, not {}.", sizes.num_hidden_layers,
                                           skipped_layers + 1));
  }
  const auto run = [=, model = clip.model](const at::Tensor& ids, const at::Tensor& mask) {
    Tensors outputs = select(
        model.forward(ids.reshape({-1, length}), mask.defined() ? mask.reshape({-1, length}) : mask, skipped_layers));
    for (auto& [name, states] : outputs) {
      states = join_chunks(states, chunks);
    }
    return outputs;
  };
  text_encoders.push_back({.part = clip.saved(),
                           .clip = clip.model,
                           .tokenizer_name = tokenizer,
                           .tokenizer = source.open_tokenizer(tokenizer),
                           .length = length,
                           .chunks = chunks,
                           .skipped_layers = skipped_layers,
                           .output_size = wanted * sizes.hidden_size,
                           .run = run});
  require_vocabulary(clip.part, sizes.vocab_size, *text_encoders.back().tokenizer);
  return sizes;
}

void Family::require_equal(const Part& part, const char* what, std::int64_t has, std::int64_t wanted) {
  if (has != wanted) {
    refuse_part(part, what, has, wanted);
  }
}

void Family::require_vocabulary(const Part& part, std::int64_t has, const diffusion::Tokenizer& tokenizer) {
  if (has < tokenizer.vocab_size()) {
    refuse_part(part, "vocab_size", has, tokenizer.vocab_size());
  }
}

at::Tensor time_ids(Size original, int top, int left, Size window) {
  return at::tensor({original.height, original.width, top, left, window.height, window.width}).to(at::kFloat);
}

} // namespace dt::examples
