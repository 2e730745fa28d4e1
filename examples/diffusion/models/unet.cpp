#include "examples/diffusion/models/unet.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "examples/diffusion/models/config_file.h"
#include "examples/diffusion/models/format.h"
#include "examples/diffusion/models/unet_blocks.h"

namespace dt::diffusion {
namespace {

using unet::Context;
using unet::Layer;
using unet::Level;

enum class Role : std::uint8_t { Unet, ControlNet };

constexpr const char* kAttendingDown = "CrossAttnDownBlock2D";
constexpr const char* kAttendingUp = "CrossAttnUpBlock2D";

std::string class_of(Role role) {
  return role == Role::Unet ? "UNet2DConditionModel" : "ControlNetModel";
}

/// Lists the fields, but for those that a file may hold in more than one form.
std::vector<Field> fields(UnetOptions& options, Role role) {
  std::vector<Field> result = {
      {"in_channels", &options.in_channels},
      {"block_out_channels", &options.block_out_channels},
      {"down_block_types", &options.down_block_types},
      {"layers_per_block", &options.layers_per_block},
      {"norm_num_groups", &options.norm_num_groups},
      {"norm_eps", &options.norm_eps},
      {"cross_attention_dim", &options.cross_attention_dim},
      {"use_linear_projection", &options.use_linear_projection},
      {"upcast_attention", &options.upcast_attention},
      {"addition_time_embed_dim", &options.addition_time_embed_dim},
      {"projection_class_embeddings_input_dim", &options.projection_class_embeddings_input_dim}};
  if (role == Role::Unet) {
    result.insert(result.end(), {{"out_channels", &options.out_channels}, {"up_block_types", &options.up_block_types}});
  } else {
    result.insert(result.end(),
                  {{"conditioning_channels", &options.conditioning_channels},
                   {"conditioning_embedding_out_channels", &options.conditioning_embedding_out_channels}});
  }
  return result;
}

/// A file holds one number for all levels, or a list.
Field by_level(const std::string& name, std::vector<std::int64_t>& values, bool as_list) {
  if (as_list) {
    return {name, &values};
  }
  return {name, values.data()};
}

void check_levels(const UnetOptions& options, Role role, const OptionChecks& checks) {
  constexpr std::size_t kMaxLevels = 16;
  const std::size_t levels = options.block_out_channels.size();
  const auto check_sizes = [&](const char* field, const std::vector<std::int64_t>& sizes) {
    checks.require(!sizes.empty() && sizes.size() <= kMaxLevels, field,
                   c10::str("must have from 1 to ", kMaxLevels, " entries"));
    std::ranges::for_each(sizes, [&](std::int64_t size) { checks.size(field, size); });
  };
  const auto check_count = [&](const char* field, std::size_t count, bool may_be_one) {
    checks.require(count == levels || (may_be_one && count == 1), field,
                   "must have as many entries as \"block_out_channels\"");
  };
  const auto check_types = [&](const char* field, const std::vector<std::string>& types, const std::string& attending,
                               const std::string& plain) {
    for (const std::string& type : types) {
      checks.require(type == attending || type == plain, field,
                     c10::str("holds ", type, ", but only ", attending, " or ", plain, " is supported here"));
    }
    check_count(field, types.size(), false);
  };
  check_sizes("block_out_channels", options.block_out_channels);
  check_sizes("attention_head_dim", options.attention_head_dim);
  check_count("attention_head_dim", options.attention_head_dim.size(), true);
  check_count("transformer_layers_per_block", options.transformer_layers_per_block.size(), true);
  check_types("down_block_types", options.down_block_types, kAttendingDown, "DownBlock2D");
  if (role == Role::Unet) {
    check_types("up_block_types", options.up_block_types, kAttendingUp, "UpBlock2D");
  } else {
    check_sizes("conditioning_embedding_out_channels", options.conditioning_embedding_out_channels);
  }
  for (std::size_t level = 0; level < levels; ++level) {
    const std::int64_t channels = options.block_out_channels[level];
    const auto check_divides = [&](const char* field, std::int64_t divisor) {
      checks.require(channels % divisor == 0, field,
                     c10::str("holds ", divisor, ", which must divide ", channels, " of \"block_out_channels\""));
    };
    check_divides("norm_num_groups", options.norm_num_groups);
    check_divides("attention_head_dim", unet::at_level(options.attention_head_dim, level));
    checks.depth("transformer_layers_per_block", unet::at_level(options.transformer_layers_per_block, level));
  }
}

void check_options(const UnetOptions& options, Role role, const OptionChecks& checks) {
  checks.size("in_channels", options.in_channels);
  checks.size("out_channels", options.out_channels);
  checks.size("conditioning_channels", options.conditioning_channels);
  checks.size("norm_num_groups", options.norm_num_groups);
  checks.size("cross_attention_dim", options.cross_attention_dim);
  checks.depth("layers_per_block", options.layers_per_block);
  checks.require(options.norm_eps >= 0, "norm_eps", "must not be negative");
  check_levels(options, role, checks);
  checks.require(options.block_out_channels.front() % 2 == 0, "block_out_channels", "must start with an even number");
  if (options.reads_sizes()) {
    checks.require(options.addition_embed_type == "text_time", "addition_embed_type",
                   c10::str("is ", options.addition_embed_type, ", but only text_time is supported here"));
    checks.size("addition_time_embed_dim", options.addition_time_embed_dim.value_or(0));
    checks.require(*options.addition_time_embed_dim % 2 == 0, "addition_time_embed_dim", "must be even");
    checks.size("projection_class_embeddings_input_dim", options.projection_class_embeddings_input_dim.value_or(0));
  }
}

void refuse_unsupported(const ConfigFile& config) {
  for (const char* field : {"center_input_sample", "dual_cross_attention", "global_pool_conditions",
                            "mid_block_only_cross_attention", "only_cross_attention", "resnet_skip_time_act"}) {
    config.require_one_of(field, {"false"});
  }
  for (const char* field : {"downsample_padding", "mid_block_scale_factor", "resnet_out_scale_factor"}) {
    config.require_one_of(field, {"1", "1.0"});
  }
  config.require_one_of("dropout", {"0", "0.0"});
  config.require_one_of("freq_shift", {"0", "0.0"});
  config.require_one_of("flip_sin_to_cos", {"true"});
  config.require_one_of("conv_in_kernel", {"3"});
  config.require_one_of("conv_out_kernel", {"3"});
  config.require_one_of("act_fn", {"silu", "swish"});
  config.require_one_of("attention_type", {"default"});
  config.require_one_of("controlnet_conditioning_channel_order", {"rgb"});
  config.require_one_of("mid_block_type", {"UNetMidBlock2DCrossAttn"});
  config.require_one_of("resnet_time_scale_shift", {"default"});
  config.require_one_of("time_embedding_type", {"positional"});
  config.require_absent("class_embed_type", "class labels");
  config.require_absent("num_class_embeds", "class labels");
  config.require_absent("cross_attention_norm", "a norm on the text");
  config.require_absent("encoder_hid_dim", "a projection of the text");
  config.require_absent("encoder_hid_dim_type", "a projection of the text");
  config.require_absent("reverse_transformer_layers_per_block", "other depths on the way up");
  config.require_absent("time_cond_proj_dim", "an embedded guidance scale");
  config.require_absent("time_embedding_act_fn", "another embedding of the timestep");
  config.require_absent("time_embedding_dim", "another embedding of the timestep");
  config.require_absent("timestep_post_act", "another embedding of the timestep");
}

UnetOptions read_unet_options(const ConfigSource& source, Role role) {
  const ConfigFile config(source, "config.json");
  config.require_one_of("_class_name", {class_of(role)});
  refuse_unsupported(config);
  UnetOptions options;
  config.read(fields(options, role));
  config.read({{"addition_embed_type", &options.addition_embed_type}});
  const auto read_by_level = [&](const char* name, std::vector<std::int64_t>& values) {
    config.read({by_level(name, values, config.holds_list(name))});
  };
  read_by_level("transformer_layers_per_block", options.transformer_layers_per_block);
  read_by_level("attention_head_dim", options.attention_head_dim);
  // Where a file has the heads under their right name too, that holds.
  std::vector<std::int64_t> heads = {0};
  read_by_level("num_attention_heads", heads);
  if (heads != std::vector<std::int64_t>{0}) {
    options.attention_head_dim = std::move(heads);
  }
  check_options(options, role, config.checks());
  return options;
}

Format controlnet_format(UnetOptions options) {
  std::string class_name = class_of(Role::ControlNet);
  std::vector<Field> all = fields(options, Role::ControlNet);
  all.push_back({"_class_name", &class_name});
  all.push_back(by_level("attention_head_dim", options.attention_head_dim, options.attention_head_dim.size() != 1));
  all.push_back(by_level("transformer_layers_per_block", options.transformer_layers_per_block,
                         options.transformer_layers_per_block.size() != 1));
  if (options.reads_sizes()) {
    all.push_back({"addition_embed_type", &options.addition_embed_type});
  }
  return {.config = config_text(all), .stem = kDiffusersStem};
}

/// Holds what the UNet and the ControlNet have in common, under the same names: the embeddings, the way down and the
/// middle.
struct Trunk : RecomputingModule {
  Trunk(const UnetOptions& given, Role role)
      : options(given),
        time(add<Embedder>(*this, "time_embedding", options.block_out_channels.front(), unet::time_width(options))),
        sizes(options.reads_sizes()
                  ? add<Embedder>(*this, "add_embedding", *options.projection_class_embeddings_input_dim,
                                  unet::time_width(options))
                  : nullptr),
        in(add_conv(*this, "conv_in", options.in_channels, options.block_out_channels.front())),
        stem(role == Role::ControlNet ? add<unet::Stem>(*this, "controlnet_cond_embedding", options) : nullptr),
        skip_channels{options.block_out_channels.front()} {
    const std::size_t last = options.block_out_channels.size() - 1;
    for (std::size_t level = 0; level <= last; ++level) {
      const std::string block = c10::str("down_blocks.", level);
      const std::int64_t channels = options.block_out_channels[level];
      const bool attends = options.down_block_types[level] == kAttendingDown;
      Level& added = down.emplace_back();
      for (std::int64_t i = 0; i < options.layers_per_block; ++i) {
        added.layers.push_back(add_layer(block, i, skip_channels.back(), level, attends));
        skip_channels.push_back(channels);
      }
      if (level < last) {
        added.resampler = add_conv(*this, block + ".downsamplers.0.conv", channels, channels, 3, 2);
        skip_channels.push_back(channels);
      }
    }
    for (const std::int64_t i : {0, 1}) {
      middle.push_back(add_layer("mid_block", i, skip_channels.back(), last, i == 0));
    }
  }

  Layer add_layer(const std::string& block, std::int64_t index, std::int64_t channels, std::size_t level,
                  bool attends) {
    return {.resnet = add<unet::Resnet>(*this, c10::str(block, ".resnets.", index), options, channels,
                                        options.block_out_channels[level]),
            .transformer = attends
                               ? add<unet::Transformer>(*this, c10::str(block, ".attentions.", index), options, level)
                               : nullptr};
  }

  [[nodiscard]] at::ScalarType dtype() const { return in->weight.scalar_type(); }

  [[nodiscard]] Context context(const UnetInputs& inputs) const {
    TORCH_CHECK(inputs.latents.dim() == 4 && inputs.text.dim() == 3 && inputs.timestep.dim() == 1,
                "UnetInputs do not have their documented shapes: latents ", inputs.latents.sizes(), ", timestep ",
                inputs.timestep.sizes(), ", text ", inputs.text.sizes());
    at::Tensor embedding = time->forward(sinusoids(inputs.timestep, options.block_out_channels.front()));
    if (sizes) {
      TORCH_CHECK(inputs.pooled.defined() && inputs.time_ids.defined(),
                  "this UNet has an addition_embed_type, so UnetInputs::pooled and time_ids must be set");
      const at::Tensor waves = sinusoids(inputs.time_ids.flatten(), *options.addition_time_embed_dim);
      embedding = embedding +
                  sizes->forward(at::cat({inputs.pooled.to(at::kFloat), waves.view({inputs.pooled.size(0), -1})}, 1));
    }
    return {.time = at::silu(embedding), .text = inputs.text.to(dtype()).contiguous(), .recompute = recompute};
  }

  /// Gives the skip connections, and the middle's output. Only a ControlNet reads `condition`.
  [[nodiscard]] UnetResiduals descend(const at::Tensor& latents, const at::Tensor& condition,
                                      const Context& shared) const {
    at::Tensor x = in->forward(latents.to(dtype()).contiguous());
    if (stem) {
      x = x + stem->forward(condition, shared);
    }
    std::vector<at::Tensor> skips = {x};
    for (const Level& level : down) {
      for (const Layer& layer : level.layers) {
        x = skips.emplace_back(layer.forward(x, {}, shared));
      }
      if (level.resampler) {
        x = skips.emplace_back(level.resampler->forward(x));
      }
    }
    for (const Layer& layer : middle) {
      x = layer.forward(x, {}, shared);
    }
    return {.down = std::move(skips), .mid = x};
  }

  UnetOptions options;
  std::shared_ptr<Embedder> time;
  std::shared_ptr<Embedder> sizes; // Only SDXL has it.
  Conv in;
  std::shared_ptr<unet::Stem> stem; // It is null in the UNet.
  std::vector<Level> down;
  std::vector<Layer> middle;
  std::vector<std::int64_t> skip_channels;
};

struct UnetModule : Trunk {
  explicit UnetModule(const UnetOptions& given) : Trunk(given, Role::Unet) {
    auto skip = skip_channels.rbegin();
    std::int64_t channels = options.block_out_channels.back();
    for (std::size_t level = down.size(); level-- > 0;) {
      const std::string block = c10::str("up_blocks.", up.size());
      const bool attends = options.up_block_types[up.size()] == kAttendingUp;
      Level& added = up.emplace_back();
      for (std::int64_t i = 0; i <= options.layers_per_block; ++i) {
        added.layers.push_back(add_layer(block, i, channels + *skip++, level, attends));
        channels = options.block_out_channels[level];
      }
      if (level > 0) {
        added.resampler = add_conv(*this, block + ".upsamplers.0.conv", channels, channels);
      }
    }
    norm = add_group_norm(*this, "conv_norm_out", channels, options.norm_num_groups, options.norm_eps);
    out = add_conv(*this, "conv_out", channels, options.out_channels);
  }

  [[nodiscard]] at::Tensor forward(const UnetInputs& inputs, const UnetResiduals& residuals) const {
    const Context shared = context(inputs);
    auto [skips, x] = descend(inputs.latents, {}, shared);
    if (residuals.mid.defined()) {
      TORCH_CHECK(residuals.down.size() == skips.size(), "the UNet has ", skips.size(), " skip connections, but got ",
                  residuals.down.size(), " residuals");
      for (std::size_t i = 0; i < skips.size(); ++i) {
        skips[i] = skips[i] + residuals.down[i].to(dtype());
      }
      x = x + residuals.mid.to(dtype());
    }
    for (const Level& level : up) {
      for (const Layer& layer : level.layers) {
        x = layer.forward(x, skips.back(), shared);
        skips.pop_back();
      }
      if (level.resampler) { // The way down rounded odd sides up, so doubling them would not fit the skip.
        x = level.resampler->forward(at::upsample_nearest2d(x, {skips.back().size(2), skips.back().size(3)}));
      }
    }
    return out->forward(at::silu(norm->forward(x)));
  }

  std::vector<Level> up;
  GroupNorm norm;
  Conv out;
};

struct ControlNetModule : Trunk {
  explicit ControlNetModule(const UnetOptions& given) : Trunk(given, Role::ControlNet) {
    for (const std::int64_t channels : skip_channels) {
      down_outs.push_back(
          add_conv(*this, c10::str("controlnet_down_blocks.", down_outs.size()), channels, channels, 1));
    }
    mid_out = add_conv(*this, "controlnet_mid_block", skip_channels.back(), skip_channels.back(), 1);
  }

  [[nodiscard]] UnetResiduals forward(const UnetInputs& inputs, const at::Tensor& condition) const {
    UnetResiduals residuals = descend(inputs.latents, condition, context(inputs));
    for (std::size_t i = 0; i < down_outs.size(); ++i) {
      residuals.down[i] = down_outs[i]->forward(residuals.down[i]);
    }
    residuals.mid = mid_out->forward(residuals.mid);
    return residuals;
  }

  std::vector<Conv> down_outs;
  Conv mid_out;
};

} // namespace

UnetOptions Unet::read_options(const ConfigSource& source) {
  return read_unet_options(source, Role::Unet);
}

Unet::Unet(const UnetOptions& options)
    : ModelWith(options, std::make_shared<UnetModule>(options), {.stem = kDiffusersStem}) {}

at::Tensor Unet::forward(const UnetInputs& inputs, const UnetResiduals& residuals) const {
  return module().as<UnetModule>()->forward(inputs, residuals);
}

UnetOptions UnetControlNet::read_options(const ConfigSource& source) {
  return read_unet_options(source, Role::ControlNet);
}

UnetControlNet::UnetControlNet(const UnetOptions& options)
    : ModelWith(options, std::make_shared<ControlNetModule>(options), controlnet_format(options)) {}

Weights UnetControlNet::initial_weights(const Weights& unet, std::uint64_t seed) const {
  const std::string origin = "the ControlNet's initial weights";
  const auto parameters = module().named_parameters();
  Weights weights;
  for (const auto& parameter : parameters) {
    const std::string& name = parameter.key();
    const std::vector<std::int64_t> shape = parameter.value().sizes().vec();
    if (name.starts_with("controlnet_cond_embedding.") && name.find(".conv_out.") == std::string::npos) {
      const at::Tensor& kernel = parameters[name.substr(0, name.rfind('.')) + ".weight"];
      const std::int64_t fan_in = kernel.numel() / kernel.size(0);
      const double bound = 1 / std::sqrt(static_cast<double>(fan_in));
      weights.set(name, computed(shape, origin, [shape, bound, seed, name] {
                    return at::empty(shape, at::kFloat).uniform_(-bound, bound, generator_for(seed, name));
                  }));
    } else if (name.starts_with("controlnet_")) {
      weights.set(name, stored_zeros(shape, origin));
    } else {
      weights.set(name, unet.at(name));
    }
  }
  return weights;
}

UnetResiduals UnetControlNet::forward(const UnetInputs& inputs, const at::Tensor& condition) const {
  return module().as<ControlNetModule>()->forward(inputs, condition);
}

void check_compatible(const UnetOptions& controlnet, const UnetOptions& unet) {
  const OptionChecks checks("the ControlNet does not fit the UNet");
  checks.same("in_channels", controlnet.in_channels, unet.in_channels);
  checks.same("cross_attention_dim", controlnet.cross_attention_dim, unet.cross_attention_dim);
  checks.same("block_out_channels", at::IntArrayRef(controlnet.block_out_channels),
              at::IntArrayRef(unet.block_out_channels));
  checks.same("layers_per_block", controlnet.layers_per_block, unet.layers_per_block);
  if (controlnet.reads_sizes()) {
    checks.same("projection_class_embeddings_input_dim", controlnet.projection_class_embeddings_input_dim.value_or(0),
                unet.projection_class_embeddings_input_dim.value_or(0));
  }
}

} // namespace dt::diffusion
