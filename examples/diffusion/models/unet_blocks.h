#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "examples/diffusion/models/layers.h"
#include "examples/diffusion/models/unet.h"

namespace dt::diffusion::unet {

/// Gives a level's entry in an option that has one for all levels, or one for each.
[[nodiscard]] inline std::int64_t at_level(const std::vector<std::int64_t>& values, std::size_t level) {
  return values.at(values.size() == 1 ? 0 : level);
}

/// Gives the width of the timestep's embedding.
[[nodiscard]] inline std::int64_t time_width(const UnetOptions& options) {
  return 4 * options.block_out_channels.front();
}

/// Holds what every block of a pass reads.
struct Context {
  /// Its shape is [batch, time_width], after its SiLU.
  at::Tensor time;
  at::Tensor text;
  bool recompute = false;
};

class Resnet : public torch::nn::Module {
 public:
  Resnet(const UnetOptions& options, std::int64_t in, std::int64_t out);

  /// The input is `x`, and after its channels those of `skip`, if that is defined.
  [[nodiscard]] at::Tensor forward(const at::Tensor& x, const at::Tensor& skip, const Context& context) const;

 private:
  /// The inputs are the projected time, `x` and perhaps `skip`.
  [[nodiscard]] at::Tensor body(const std::vector<at::Tensor>& inputs) const;

  Linear time_;
  GroupNorm norm1_;
  Conv conv1_;
  GroupNorm norm2_;
  Conv conv2_;
  Conv shortcut_; // It is null if the channels do not change.
};

/// diffusers' Transformer2DModel takes each position as a token, which attends to the others and to the text.
class Transformer : public torch::nn::Module {
 public:
  Transformer(const UnetOptions& options, std::size_t level);

  [[nodiscard]] at::Tensor forward(const at::Tensor& x, const Context& context) const;

 private:
  struct Block;

  /// This is a linear layer on tokens, or the same as a 1 x 1 convolution.
  struct Projection {
    Linear linear;
    Conv conv;
  };

  GroupNorm norm_;
  Projection in_;
  std::vector<std::shared_ptr<Block>> blocks_;
  Projection out_;
};

/// Holds a resnet, and the transformer that may follow it.
struct Layer {
  std::shared_ptr<Resnet> resnet;
  std::shared_ptr<Transformer> transformer;

  [[nodiscard]] at::Tensor forward(const at::Tensor& x, const at::Tensor& skip, const Context& context) const;
};

/// Holds the layers at one resolution, and the convolution that leads to the next, if there is a next.
struct Level {
  std::vector<Layer> layers;
  Conv resampler;
};

/// Brings a ControlNet's conditioning image down to the latents' size.
class Stem : public torch::nn::Module {
 public:
  explicit Stem(const UnetOptions& options);

  [[nodiscard]] at::Tensor forward(const at::Tensor& image, const Context& context) const;

 private:
  [[nodiscard]] at::Tensor body(const at::Tensor& image) const;

  std::vector<Conv> convs_;
  Conv out_;
};

} // namespace dt::diffusion::unet
