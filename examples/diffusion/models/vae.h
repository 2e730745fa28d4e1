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
  /// One entry for each resolution.
  std::vector<std::int64_t> block_out_channels = {64};
  std::int64_t layers_per_block = 1;
  std::int64_t latent_channels = 4;
  std::int64_t norm_num_groups = 32;
  std::int64_t sample_size = 32;
  double scaling_factor = 0.18215;
  double shift_factor = 0.0;
  /// Empty, or one value for each latent channel.
  std::vector<double> latents_mean;
  std::vector<double> latents_std;
  /// Says that this VAE may overflow in fp16.
  bool force_upcast = true;
  bool use_quant_conv = true;
  bool use_post_quant_conv = true;
  bool mid_block_add_attention = true;

  /// Pixels along one side of a latent.
  [[nodiscard]] std::int64_t downscale() const { return (std::int64_t{1} << block_out_channels.size()) / 2; }
};

/// diffusers' AutoencoderKL.
class Vae : public Model {
 public:
  /// Reads the source's config.json.
  [[nodiscard]] static VaeOptions read_options(const ConfigSource& source);

  explicit Vae(const VaeOptions& options);

  [[nodiscard]] const VaeOptions& options() const;

  /// From pixels in [-1, 1], [batch, in_channels, height, width], to moments: latent_channels means, then as many log
  /// variances, along dimension 1.
  ///
  /// With a `tile` other than 0, a larger image is done in tiles with sides of that many pixels, rounded down to a
  /// multiple of four latents. They overlap by a quarter and are blended, as with diffusers' enable_tiling().
  [[nodiscard]] at::Tensor encode(const at::Tensor& pixels, std::int64_t tile = 0) const;

  /// From latents that are not normalised to pixels in about [-1, 1]. `tile` is as for encode.
  [[nodiscard]] at::Tensor decode(const at::Tensor& latents, std::int64_t tile = 0) const;
};

/// Draws latents from Vae::encode's moments, given standard normal `noise` in the latents' shape.
[[nodiscard]] at::Tensor sample_latents(const at::Tensor& moments, const at::Tensor& noise);

/// From the VAE's latents to the diffusion model's: (latents - shift_factor) * scaling_factor, or where the VAE has
/// them, (latents - latents_mean) * scaling_factor / latents_std.
[[nodiscard]] at::Tensor normalize_latents(const at::Tensor& latents, const VaeOptions& options);

/// Undoes normalize_latents.
[[nodiscard]] at::Tensor denormalize_latents(const at::Tensor& latents, const VaeOptions& options);

} // namespace dt::diffusion
