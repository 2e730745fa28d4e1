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
  /// The side of the latents that the model was trained on. It has no effect on the model.
  std::optional<std::int64_t> sample_size;
  std::int64_t in_channels = 4;
  std::int64_t out_channels = 4;
  /// One entry for each level of resolution.
  std::vector<std::int64_t> block_out_channels = {320, 640, 1280, 1280};
  std::vector<std::string> down_block_types = {"CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D",
                                               "DownBlock2D"};
  std::vector<std::string> up_block_types = {"UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D",
                                             "CrossAttnUpBlock2D"};
  std::int64_t layers_per_block = 2;
  std::int64_t norm_num_groups = 32;
  double norm_eps = 1e-5;
  /// The width of the text.
  std::int64_t cross_attention_dim = 1280;
  /// One entry for all levels, or one for each.
  std::vector<std::int64_t> transformer_layers_per_block = {1};
  /// The number of heads, in spite of its name. One entry for all levels, or one for each.
  std::vector<std::int64_t> attention_head_dim = {8};
  bool use_linear_projection = false;
  /// Only stored: the fused kernels always take attention's scores in fp32.
  bool upcast_attention = false;
  /// Empty, or "text_time" for SDXL, which then sets the next two.
  std::string addition_embed_type;
  std::optional<std::int64_t> addition_time_embed_dim;
  std::optional<std::int64_t> projection_class_embeddings_input_dim;

  /// For a ControlNet: the channels of its conditioning image,
  std::int64_t conditioning_channels = 3;
  /// and those of the stem that reads it. Each entry after the first halves the image's sides.
  std::vector<std::int64_t> conditioning_embedding_out_channels = {16, 32, 96, 256};

  /// Whether the model reads UnetInputs::pooled and time_ids.
  [[nodiscard]] bool reads_sizes() const { return !addition_embed_type.empty(); }
};

struct UnetInputs {
  /// [batch, in_channels, height, width]. The sides may be odd.
  at::Tensor latents;
  /// [batch], from 0 (clean) to 999, in fp32 or as whole numbers.
  at::Tensor timestep;
  /// [batch, tokens, cross_attention_dim].
  at::Tensor text;
  /// SDXL only: [batch, width], the second encoder's ClipOutput::projected.
  at::Tensor pooled;
  /// SDXL only: [batch, 6], in fp32: the original height and width, the crop's top and left, and its height and width.
  at::Tensor time_ids;
};

/// What a ControlNet adds to each of the UNet's skip connections, and to the output of its middle block.
struct UnetResiduals {
  std::vector<at::Tensor> down;
  at::Tensor mid;
};

/// diffusers' UNet2DConditionModel, as in Stable Diffusion 1, 2 and XL.
class Unet : public Model {
 public:
  /// Reads the source's config.json.
  [[nodiscard]] static UnetOptions read_options(const ConfigSource& source);

  explicit Unet(const UnetOptions& options);

  [[nodiscard]] const UnetOptions& options() const;

  /// Keeps only the inputs of each resnet and each transformer block for backward, and runs it again there.
  void set_recompute(bool recompute) const;

  /// [batch, out_channels, height, width].
  [[nodiscard]] at::Tensor forward(const UnetInputs& inputs, const UnetResiduals& residuals = {}) const;
};

/// diffusers' ControlNetModel. A new one takes the UNet's options.
class UnetControlNet : public Model {
 public:
  /// Reads the source's config.json.
  [[nodiscard]] static UnetOptions read_options(const ConfigSource& source);

  /// Every layer is random, the connecting ones too: training starts from initial_weights.
  explicit UnetControlNet(const UnetOptions& options);

  [[nodiscard]] const UnetOptions& options() const;

  /// As Unet::set_recompute.
  void set_recompute(bool recompute) const;

  /// Where training starts: the UNet's way down, zeros for the layers that connect the two, and for the stem torch's
  /// default initialisation, drawn from `seed` alone. Reads nothing yet.
  [[nodiscard]] Weights initial_weights(const Weights& unet, std::uint64_t seed) const;

  /// `condition` is the conditioning image, from 0 to 1: [batch, conditioning_channels, height, width] in pixels.
  [[nodiscard]] UnetResiduals forward(const UnetInputs& inputs, const at::Tensor& condition, double scale = 1.0) const;
};

/// Throws InputError, naming the field, unless this ControlNet can drive this UNet.
void check_compatible(const UnetOptions& controlnet, const UnetOptions& unet);

} // namespace dt::diffusion
