#include "examples/diffusion/models/flux.h"

#include <algorithm>
#include <numeric>
#include <string>

#include "examples/diffusion/models/config_file.h"
#include "examples/diffusion/models/flux_blocks.h"
#include "examples/diffusion/models/format.h"

namespace dt::diffusion {
namespace {

using flux::Context;
using flux::DoubleBlock;
using flux::SingleBlock;
using flux::width;

constexpr const char* kTransformerClass = "FluxTransformer2DModel";
constexpr const char* kControlNetClass = "FluxControlNetModel";

std::vector<Field> fields(FluxOptions& options, const std::string& class_name) {
  std::vector<Field> result = {{"in_channels", &options.in_channels},
                               {"num_layers", &options.num_layers},
                               {"num_single_layers", &options.num_single_layers},
                               {"attention_head_dim", &options.attention_head_dim},
                               {"num_attention_heads", &options.num_attention_heads},
                               {"joint_attention_dim", &options.joint_attention_dim},
                               {"pooled_projection_dim", &options.pooled_projection_dim},
                               {"guidance_embeds", &options.guidance_embeds},
                               {"axes_dims_rope", &options.axes_dims_rope}};
  if (class_name == kTransformerClass) {
    result.push_back({"out_channels", &options.out_channels});
  }
  return result;
}

void check_options(const FluxOptions& options, const OptionChecks& checks) {
  checks.size("in_channels", options.in_channels);
  checks.size("out_channels", options.out_channels.value_or(options.in_channels));
  checks.depth("num_layers", options.num_layers, 0);
  checks.depth("num_single_layers", options.num_single_layers, 0);
  checks.require(options.num_layers + options.num_single_layers > 0, "num_layers",
                 "and \"num_single_layers\" are both 0, but a model needs a block");
  checks.size("attention_head_dim", options.attention_head_dim);
  checks.size("num_attention_heads", options.num_attention_heads);
  checks.size("joint_attention_dim", options.joint_attention_dim);
  checks.size("pooled_projection_dim", options.pooled_projection_dim);
  const std::vector<std::int64_t>& axes = options.axes_dims_rope;
  const auto fits = [&](std::int64_t axis) { return axis >= 0 && axis <= options.attention_head_dim && axis % 2 == 0; };
  checks.require(axes.size() == 3 && std::ranges::all_of(axes, fits) &&
                     std::reduce(axes.begin(), axes.end()) == options.attention_head_dim,
                 "axes_dims_rope",
                 c10::str("is ", at::IntArrayRef(axes), ", but must be three even numbers that add up to ",
                          "\"attention_head_dim\", ", options.attention_head_dim));
}

FluxOptions read_flux_options(const ConfigSource& source, const std::string& class_name) {
  const ConfigFile config(source, "config.json");
  config.require_one_of("_class_name", {class_name});
  config.require_one_of("patch_size", {"1"});
  config.require_absent("num_mode", "a union ControlNet's modes");
  config.require_absent("conditioning_embedding_channels", "a ControlNet that reads pixels in place of latents");
  FluxOptions options;
  config.read(fields(options, class_name));
  check_options(options, config.checks());
  return options;
}

Format format(FluxOptions options, std::string class_name) {
  std::int64_t patch_size = 1;
  std::vector<Field> all = fields(options, class_name);
  all.push_back({"_class_name", &class_name});
  all.push_back({"patch_size", &patch_size});
  return {.config = config_text(all), .stem = kDiffusersStem};
}

/// Holds what the transformer and the ControlNet have in common, under the same names.
struct Trunk : RecomputingModule {
  Trunk(const FluxOptions& given, bool reads_condition)
      : options(given),
        conditioning(add<flux::Conditioning>(*this, "time_text_embed", options)),
        text_in(add_linear(*this, "context_embedder", options.joint_attention_dim, width(options))),
        image_in(add_linear(*this, "x_embedder", options.in_channels, width(options))),
        condition_in(reads_condition ? add_linear(*this, "controlnet_x_embedder", options.in_channels, width(options))
                                     : nullptr),
        double_blocks(add_list<DoubleBlock>(*this, "transformer_blocks", options.num_layers, options)),
        single_blocks(add_list<SingleBlock>(*this, "single_transformer_blocks", options.num_single_layers, options)) {}

  [[nodiscard]] Context context(const FluxInputs& inputs, bool is_precomputed = false) const {
    TORCH_CHECK(inputs.image.dim() == 3 && inputs.text.dim() == 3 && inputs.timestep.dim() == 1 &&
                    inputs.image_ids.sizes().equals({inputs.image.size(1), 3}),
                "FluxInputs do not have their documented shapes: image ", inputs.image.sizes(), ", image_ids ",
                inputs.image_ids.sizes(), ", text ", inputs.text.sizes(), ", timestep ", inputs.timestep.sizes());
    return {.conditioning = is_precomputed ? at::Tensor() : conditioning->forward(inputs),
            .rotary = flux::rotary_table(inputs.image_ids, inputs.text.size(1), options.axes_dims_rope),
            .recompute = recompute};
  }

  [[nodiscard]] DoubleBlock::Streams embed(const FluxInputs& inputs) const {
    const at::ScalarType dtype = image_in->weight.scalar_type();
    const at::Tensor text = text_in->forward(inputs.text.to(dtype));
    return {.image = image_in->forward(inputs.image.to(dtype)), .text = text};
  }

  FluxOptions options;
  std::shared_ptr<flux::Conditioning> conditioning;
  Linear text_in;
  Linear image_in;
  Linear condition_in; // It is null in the transformer.
  std::vector<std::shared_ptr<DoubleBlock>> double_blocks;
  std::vector<std::shared_ptr<SingleBlock>> single_blocks;
};

/// Each residual serves an equal run of blocks, rounded up, so the last residuals may serve none.
const at::Tensor& residual_for(const std::vector<at::Tensor>& residuals, std::size_t block, std::size_t blocks) {
  return residuals[block / ((blocks + residuals.size() - 1) / residuals.size())];
}

struct TransformerModule : Trunk {
  explicit TransformerModule(const FluxOptions& given)
      : Trunk(given, /*reads_condition=*/false),
        final_modulation(add_linear(*this, "norm_out.linear", width(options), 2 * width(options))),
        out(add_linear(*this, "proj_out", width(options), options.out_channels.value_or(options.in_channels))) {}

  [[nodiscard]] std::vector<Linear> modulation_layers() const {
    std::vector<Linear> layers;
    for (const auto& block : double_blocks) {
      std::ranges::copy(block->modulation_layers(), std::back_inserter(layers));
    }
    for (const auto& block : single_blocks) {
      layers.push_back(block->modulation_layer());
    }
    layers.push_back(final_modulation);
    return layers;
  }

  /// Pairs each modulation layer with its columns of `rows`.
  [[nodiscard]] std::vector<std::pair<Linear, at::Tensor>> columns_of(const at::Tensor& rows) const {
    std::vector<std::pair<Linear, at::Tensor>> columns;
    std::int64_t first = 0;
    for (const Linear& layer : modulation_layers()) {
      columns.emplace_back(layer, rows.unsqueeze(1).narrow(2, first, layer->options.out_features()));
      first += layer->options.out_features();
    }
    return columns;
  }

  [[nodiscard]] at::Tensor modulation(const FluxInputs& inputs) const {
    const at::Tensor embedded = conditioning->forward(inputs);
    std::int64_t size = 0;
    for (const Linear& layer : modulation_layers()) {
      size += layer->options.out_features();
    }
    const at::Tensor rows = at::empty({embedded.size(0), size}, embedded.options().device(at::kCPU));
    for (const auto& [layer, columns] : columns_of(rows)) {
      columns.copy_(layer->forward(embedded));
    }
    return rows;
  }

  [[nodiscard]] at::Tensor forward(const FluxInputs& inputs, const FluxResiduals& residuals,
                                   const at::Tensor& modulation) const {
    Context shared = context(inputs, modulation.defined());
    if (modulation.defined()) {
      for (const auto& [layer, columns] : columns_of(modulation)) {
        shared.precomputed[layer.get()] = columns.contiguous();
      }
    }
    DoubleBlock::Streams streams = embed(inputs);
    const at::ScalarType dtype = streams.image.scalar_type();
    for (std::size_t i = 0; i < double_blocks.size(); ++i) {
      streams = double_blocks[i]->forward(streams, shared);
      if (!residuals.double_blocks.empty()) {
        streams.image = streams.image + residual_for(residuals.double_blocks, i, double_blocks.size()).to(dtype);
      }
    }
    const std::int64_t text_tokens = streams.text.size(1);
    at::Tensor tokens = at::cat({streams.text, streams.image}, 1);
    streams = {};
    for (std::size_t i = 0; i < single_blocks.size(); ++i) {
      tokens = single_blocks[i]->forward(tokens, shared);
      if (!residuals.single_blocks.empty()) {
        const at::Tensor residual = residual_for(residuals.single_blocks, i, single_blocks.size()).to(dtype);
        tokens = tokens + at::constant_pad_nd(residual, {0, 0, text_tokens, 0});
      }
    }
    // Here the scale comes before the shift, unlike in the blocks.
    const std::vector<at::Tensor> scale_shift = shared.modulation(final_modulation).chunk(2, -1);
    return out->forward(flux::modulate(tokens.slice(1, text_tokens), scale_shift[1], scale_shift[0]));
  }

  Linear final_modulation;
  Linear out;
};

struct ControlNetModule : Trunk {
  explicit ControlNetModule(const FluxOptions& given)
      : Trunk(given, /*reads_condition=*/true),
        double_outs(
            add_list<LinearLayer>(*this, "controlnet_blocks", options.num_layers, width(options), width(options))),
        single_outs(add_list<LinearLayer>(*this, "controlnet_single_blocks", options.num_single_layers, width(options),
                                          width(options))) {}

  [[nodiscard]] FluxResiduals forward(const FluxInputs& inputs, const at::Tensor& condition) const {
    const Context shared = context(inputs);
    DoubleBlock::Streams streams = embed(inputs);
    streams.image = streams.image + condition_in->forward(condition.to(streams.image.scalar_type()));
    FluxResiduals residuals;
    for (const auto& block : double_blocks) {
      streams = block->forward(streams, shared);
      residuals.double_blocks.push_back(streams.image);
    }
    if (!single_blocks.empty()) {
      at::Tensor tokens = at::cat({streams.text, streams.image}, 1);
      for (const auto& block : single_blocks) {
        tokens = block->forward(tokens, shared);
        residuals.single_blocks.push_back(tokens.slice(1, streams.text.size(1)));
      }
    }
    const auto project = [](const std::vector<Linear>& layers, std::vector<at::Tensor>& states) {
      for (std::size_t i = 0; i < layers.size(); ++i) {
        states[i] = layers[i]->forward(states[i].contiguous());
      }
    };
    project(double_outs, residuals.double_blocks);
    project(single_outs, residuals.single_blocks);
    return residuals;
  }

  std::vector<Linear> double_outs;
  std::vector<Linear> single_outs;
};

} // namespace

FluxOptions FluxTransformer::read_options(const ConfigSource& source) {
  return read_flux_options(source, kTransformerClass);
}

FluxTransformer::FluxTransformer(const FluxOptions& options)
    : ModelWith(options, std::make_shared<TransformerModule>(options), format(options, kTransformerClass)) {}

at::Tensor FluxTransformer::forward(const FluxInputs& inputs, const FluxResiduals& residuals,
                                    const at::Tensor& modulation) const {
  return module().as<TransformerModule>()->forward(inputs, residuals, modulation);
}

at::Tensor FluxTransformer::modulation(const FluxInputs& inputs) const {
  return module().as<TransformerModule>()->modulation(inputs);
}

bool FluxTransformer::has_frozen_modulation() const {
  const TransformerModule& own = *module().as<TransformerModule>();
  std::vector<Linear> layers = own.modulation_layers();
  for (const auto& part : own.conditioning->modules(/*include_self=*/false)) {
    if (const auto layer = std::dynamic_pointer_cast<LinearLayer>(part)) {
      layers.push_back(layer);
    }
  }
  return std::ranges::none_of(layers, [](const Linear& layer) {
    return layer->adapter || layer->weight.requires_grad() || layer->bias.requires_grad();
  });
}

FluxOptions FluxControlNet::read_options(const ConfigSource& source) {
  return read_flux_options(source, kControlNetClass);
}

FluxControlNet::FluxControlNet(const FluxOptions& options)
    : ModelWith(options, std::make_shared<ControlNetModule>(options), format(options, kControlNetClass)) {}

Weights FluxControlNet::initial_weights(const Weights& transformer) const {
  Weights weights;
  for (const auto& [name, shape] : parameter_shapes()) {
    weights.set(name, name.starts_with("controlnet_") ? stored_zeros(shape, "the ControlNet's initial zeros")
                                                      : transformer.at(name));
  }
  return weights;
}

FluxResiduals FluxControlNet::forward(const FluxInputs& inputs, const at::Tensor& condition) const {
  return module().as<ControlNetModule>()->forward(inputs, condition);
}

void check_compatible(const FluxOptions& controlnet, const FluxOptions& transformer) {
  const OptionChecks checks("the ControlNet does not fit the transformer");
  checks.same("in_channels", controlnet.in_channels, transformer.in_channels);
  checks.same("num_attention_heads * attention_head_dim", width(controlnet), width(transformer));
  checks.same("joint_attention_dim", controlnet.joint_attention_dim, transformer.joint_attention_dim);
  checks.same("pooled_projection_dim", controlnet.pooled_projection_dim, transformer.pooled_projection_dim);
}

at::Tensor pack_latents(const at::Tensor& latents) {
  TORCH_CHECK(latents.dim() == 4 && latents.size(2) % 2 == 0 && latents.size(3) % 2 == 0,
              "latents must be [batch, channels, height, width] with even sides, but are ", latents.sizes());
  const at::Tensor patches = latents.unflatten(3, {-1, 2}).unflatten(2, {-1, 2}).permute({0, 2, 4, 1, 3, 5});
  return patches.flatten(3).flatten(1, 2);
}

at::Tensor unpack_latents(const at::Tensor& tokens, std::int64_t height, std::int64_t width) {
  const at::Tensor patches = tokens.unflatten(2, {-1, 2, 2}).unflatten(1, {height / 2, width / 2});
  return patches.permute({0, 3, 1, 4, 2, 5}).reshape({tokens.size(0), -1, height, width});
}

at::Tensor image_ids(std::int64_t height, std::int64_t width, at::Device device) {
  const at::TensorOptions options = at::device(device).dtype(at::kFloat);
  const at::Tensor rows = at::arange(height / 2, options).unsqueeze(1).expand({height / 2, width / 2});
  const at::Tensor columns = at::arange(width / 2, options).expand_as(rows);
  return at::stack({at::zeros_like(rows), rows, columns}, 2).flatten(0, 1);
}

} // namespace dt::diffusion
