#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "dt/weights.h"
#include "examples/diffusion/models/model.h"

namespace dt::diffusion {

/// Describes a FLUX transformer or ControlNet. The names and defaults are those of diffusers' config.json.
struct FluxOptions {
  /// These are values in a token: four times the VAE's latent channels.
  std::int64_t in_channels = 64;
  /// It defaults to in_channels. A ControlNet has none.
  std::optional<std::int64_t> out_channels;
  std::int64_t num_layers = 19;
  std::int64_t num_single_layers = 38;
  std::int64_t attention_head_dim = 128;
  std::int64_t num_attention_heads = 24;
  /// This is the width of T5.
  std::int64_t joint_attention_dim = 4096;
  /// This is the width of CLIP.
  std::int64_t pooled_projection_dim = 768;
  bool guidance_embeds = false;
  /// These are three even numbers that add up to attention_head_dim.
  std::vector<std::int64_t> axes_dims_rope = {16, 56, 56};
};

struct FluxInputs {
  /// Its shape is [batch, image tokens, in_channels], from pack_latents.
  at::Tensor image;
  /// Its shape is [image tokens, 3], from image_ids. The text's positions are all zero.
  at::Tensor image_ids;
  /// Its shape is [batch, text tokens, joint_attention_dim], from T5.
  at::Tensor text;
  /// Its shape is [batch, pooled_projection_dim], from CLIP.
  at::Tensor pooled;
  /// Its shape is [batch], from 0 (clean) to 1 (noise).
  at::Tensor timestep;
  /// Its shape is [batch], such as 3.5. It is read only if the model has guidance_embeds.
  at::Tensor guidance;
};

/// Holds what a ControlNet adds to the image tokens, one tensor for each of its blocks.
struct FluxResiduals {
  std::vector<at::Tensor> double_blocks;
  std::vector<at::Tensor> single_blocks;
};

/// This is diffusers' FluxTransformer2DModel.
class FluxTransformer : public ModelWith<FluxOptions> {
 public:
  [[nodiscard]] static FluxOptions read_options(const ConfigSource& source);
  explicit FluxTransformer(const FluxOptions& options);

  /// Gives the velocity, noise minus image: [batch, image tokens, out_channels]. Given the batch's `modulation`, it
  /// reads none of the weights behind that, which are over a quarter of the model.
  [[nodiscard]] at::Tensor forward(const FluxInputs& inputs, const FluxResiduals& residuals = {},
                                   const at::Tensor& modulation = {}) const;

  /// Gives the shifts, scales and gates of all blocks, side by side in one row for each sample. It reads only
  /// `timestep`, `guidance` and `pooled`. The rows are on the CPU, since many would take much of a small GPU.
  [[nodiscard]] at::Tensor modulation(const FluxInputs& inputs) const;
  /// Says whether nothing behind the modulation learns or has an adapter.
  [[nodiscard]] bool has_frozen_modulation() const;
};

/// This is diffusers' FluxControlNetModel. Its options are the base transformer's, with fewer layers.
class FluxControlNet : public ModelWith<FluxOptions> {
 public:
  [[nodiscard]] static FluxOptions read_options(const ConfigSource& source);
  /// Every layer is random, the connecting ones too: training starts from initial_weights.
  explicit FluxControlNet(const FluxOptions& options);

  /// Gives the weights that training starts from: the base transformer's embedders and first blocks, and zeros for the
  /// layers that connect the two. Reads nothing yet. Throws InputError if the base has too few blocks.
  [[nodiscard]] Weights initial_weights(const Weights& transformer) const;

  /// `condition` holds the conditioning image's latents, normalised and packed like `inputs.image`.
  [[nodiscard]] FluxResiduals forward(const FluxInputs& inputs, const at::Tensor& condition) const;
};

/// Throws InputError, naming the field, unless this ControlNet can drive this transformer.
void check_compatible(const FluxOptions& controlnet, const FluxOptions& transformer);

/// Turns each 2 x 2 patch into a token: [batch, channels, height, width] to [batch, height * width / 4, channels * 4].
[[nodiscard]] at::Tensor pack_latents(const at::Tensor& latents);

/// Undoes pack_latents. `height` and `width` are the latents'.
[[nodiscard]] at::Tensor unpack_latents(const at::Tensor& tokens, std::int64_t height, std::int64_t width);

/// Gives (0, row, column) for each token of latents of this height and width: [height * width / 4, 3], in fp32.
[[nodiscard]] at::Tensor image_ids(std::int64_t height, std::int64_t width, at::Device device);

} // namespace dt::diffusion
