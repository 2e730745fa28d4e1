#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "examples/diffusion/models/model.h"

namespace dt::diffusion {

/// The names and defaults are those of diffusers' config.json.
struct VaeOptions {
  std::int64_t in_channels = 3;
  std::int64_t out_channels = 3;
  /// There is one entry for each resolution.
  std::vector<std::int64_t> block_out_channels = {64};
  std::int64_t layers_per_block = 1;
  std::int64_t latent_channels = 4;
  std::int64_t norm_num_groups = 32;
  double scaling_factor = 0.18215;
  double shift_factor = 0.0;
  /// It is empty, or one value for each latent channel.
  std::vector<double> latents_mean;
  std::vector<double> latents_std;
  bool use_quant_conv = true;
  bool use_post_quant_conv = true;
  bool mid_block_add_attention = true;

  /// Gives the number of pixels along one side of a latent.
  [[nodiscard]] std::int64_t downscale() const { return (std::int64_t{1} << block_out_channels.size()) / 2; }
};

/// This is diffusers' AutoencoderKL.
class Vae : public ModelWith<VaeOptions> {
 public:
  [[nodiscard]] static VaeOptions read_options(const ConfigSource& source);
  explicit Vae(const VaeOptions& options);

  /// Maps pixels in [-1, 1], [batch, in_channels, height, width], to moments: latent_channels means, then as many
  /// log variances, along dimension 1.
  ///
  /// With a `tile` other than 0, a larger image is done in tiles with sides of that many pixels, rounded down to a
  /// multiple of four latents. They overlap by a quarter and are blended, as with diffusers' enable_tiling().
  [[nodiscard]] at::Tensor encode(const at::Tensor& pixels, std::int64_t tile = 0) const;

  /// Maps latents that are not normalised to pixels in about [-1, 1]. `tile` is as for encode.
  [[nodiscard]] at::Tensor decode(const at::Tensor& latents, std::int64_t tile = 0) const;
};

/// Draws latents from Vae::encode's moments, given standard normal `noise` in the latents' shape.
[[nodiscard]] at::Tensor sample_latents(const at::Tensor& moments, const at::Tensor& noise);

/// Maps the VAE's latents to the diffusion model's: (latents - shift_factor) * scaling_factor, or where the VAE
/// has them, (latents - latents_mean) * scaling_factor / latents_std.
[[nodiscard]] at::Tensor normalize_latents(const at::Tensor& latents, const VaeOptions& options);

/// Undoes normalize_latents.
[[nodiscard]] at::Tensor denormalize_latents(const at::Tensor& latents, const VaeOptions& options);

} // namespace dt::diffusion
