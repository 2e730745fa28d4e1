#include "examples/diffusion/family.h"

#include <ATen/ops/full.h>
#include <ATen/ops/tensor.h>
#include <fmt/format.h>

#include <algorithm>

#include "dt/errors.h"

namespace dt::examples {
namespace {

constexpr std::int64_t kClipLength = 77;

[[noreturn]] void refuse_part(const Part& part, const char* what, std::int64_t has, std::int64_t wanted) {
  throw InputError(
      fmt::format("the {} in {} does not fit the rest of the model: {} is {}, where {} is needed. Use the parts of "
                  "one text-to-image model.",
                  part.name, part.path.string(), what, has, wanted));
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

Tensors Family::draw(at::IntArrayRef shape, Noise& source) const {
  at::Tensor noise = draw_noise(shape, source);
  if (options.objective.noise_offset != 0) {
    noise = noise.add(source.normal({shape[0], 1, 1}), options.objective.noise_offset);
  }
  const Level drawn = draw_level(source);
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
                                               Tensors (*select)(const diffusion::ClipOutput&)) {
  const Component<diffusion::ClipEncoder> clip(source, part);
  const diffusion::ClipOptions& sizes = clip.model.options();
  const std::int64_t length = options.text.clip_length.value_or(std::min(kClipLength, sizes.max_position_embeddings));
  if (length > sizes.max_position_embeddings) {
    Flags::refuse("tokenizer_max_length",
                  fmt::format("must be at most {} for this model, not {}.", sizes.max_position_embeddings, length));
  }
  text_encoders.push_back({.part = clip.saved(),
                           .clip = clip.model,
                           .tokenizer_name = tokenizer,
                           .tokenizer = source.open_tokenizer(tokenizer),
                           .length = length,
                           .output_size = length * sizes.hidden_size,
                           .run = [model = clip.model, select](const at::Tensor& ids, const at::Tensor& mask) {
                             return select(model.forward(ids, mask));
                           }});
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
