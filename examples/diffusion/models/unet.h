#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "dt/weights.h"
#include "examples/diffusion/models/model.h"

namespace dt::diffusion {

/// Describes a Stable Diffusion UNet or ControlNet. The names and defaults are those of diffusers' config.json.
struct UnetOptions {
  std::int64_t in_channels = 4;
  std::int64_t out_channels = 4;
  /// There is one entry for each level of resolution.
  std::vector<std::int64_t> block_out_channels = {320, 640, 1280, 1280};
  std::vector<std::string> down_block_types = {"CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D",
                                               "DownBlock2D"};
  std::vector<std::string> up_block_types = {"UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D",
                                             "CrossAttnUpBlock2D"};
  std::int64_t layers_per_block = 2;
  std::int64_t norm_num_groups = 32;
  double norm_eps = 1e-5;
  /// This is the width of the text.
  std::int64_t cross_attention_dim = 1280;
  /// There is one entry for all levels, or one for each.
  std::vector<std::int64_t> transformer_layers_per_block = {1};
  /// This is the number of heads, in spite of its name. There is one entry for all levels, or one for each.
  std::vector<std::int64_t> attention_head_dim = {8};
  bool use_linear_projection = false;
  /// This is only passed on: the fused kernels always take attention's scores in fp32.
  bool upcast_attention = false;
  /// It is empty, or "text_time" for SDXL, which then sets the next two.
  std::string addition_embed_type;
  std::optional<std::int64_t> addition_time_embed_dim;
  std::optional<std::int64_t> projection_class_embeddings_input_dim;

  /// A ControlNet's conditioning image has so many channels.
  std::int64_t conditioning_channels = 3;
  /// These are the channels of the stem that reads that image. Each entry after the first halves the image's sides.
  std::vector<std::int64_t> conditioning_embedding_out_channels = {16, 32, 96, 256};

  /// Says whether the model reads UnetInputs::pooled and time_ids.
  [[nodiscard]] bool reads_sizes() const { return !addition_embed_type.empty(); }
};

struct UnetInputs {
  /// Its shape is [batch, in_channels, height, width]. The sides may be odd.
  at::Tensor latents;
  /// Its shape is [batch], from 0 (clean) to 999, in fp32 or as whole numbers.
  at::Tensor timestep;
  /// Its shape is [batch, tokens, cross_attention_dim].
  at::Tensor text;
  /// Only SDXL reads it. It is the second encoder's ClipOutput::projected, [batch, width].
  at::Tensor pooled;
  /// Only SDXL reads it. It is [batch, 6], in fp32: the original height and width, the crop's top and left, and its
  /// height and width.
  at::Tensor time_ids;
};

/// Holds what a ControlNet adds to each of the UNet's skip connections, and to the output of its middle block.
struct UnetResiduals {
  std::vector<at::Tensor> down;
  at::Tensor mid;
};

/// This is diffusers' UNet2DConditionModel, as in Stable Diffusion 1, 2 and XL.
class Unet : public ModelWith<UnetOptions> {
 public:
  [[nodiscard]] static UnetOptions read_options(const ConfigSource& source);
  explicit Unet(const UnetOptions& options);

  /// Gives [batch, out_channels, height, width].
  [[nodiscard]] at::Tensor forward(const UnetInputs& inputs, const UnetResiduals& residuals = {}) const;
};

/// This is diffusers' ControlNetModel. A new one takes the UNet's options.
class UnetControlNet : public ModelWith<UnetOptions> {
 public:
  [[nodiscard]] static UnetOptions read_options(const ConfigSource& source);
  /// Every layer is random, the connecting ones too: training starts from initial_weights.
  explicit UnetControlNet(const UnetOptions& options);

  /// Gives the weights that training starts from: the UNet's way down, zeros for the layers that connect the two, and
  /// for the stem torch's default initialisation, drawn from `seed` alone. Reads nothing yet.
  [[nodiscard]] Weights initial_weights(const Weights& unet, std::uint64_t seed) const;

  /// `condition` is the conditioning image, from 0 to 1: [batch, conditioning_channels, height, width] in pixels.
  [[nodiscard]] UnetResiduals forward(const UnetInputs& inputs, const at::Tensor& condition) const;
};

/// Throws InputError, naming the field, unless this ControlNet can drive this UNet.
void check_compatible(const UnetOptions& controlnet, const UnetOptions& unet);

} // namespace dt::diffusion
