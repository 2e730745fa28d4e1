#include "examples/diffusion/models/flux_blocks.h"

#include <array>
#include <cmath>
#include <string>

namespace dt::diffusion::flux {
namespace {

constexpr double kNormEps = 1e-6;
constexpr double kLongestPeriod = 10000;
constexpr std::int64_t kSinusoids = 256;
constexpr std::int64_t kExpansion = 4;

/// The product is rounded to `dtype` on purpose, as in diffusers: in bf16, guidance 3.5 becomes 3504, which changes
/// the fast sinusoids completely, and a ControlNet must train on what it will be sampled with.
at::Tensor rounded_sinusoids(const at::Tensor& values, at::ScalarType dtype) {
  return sinusoids(values.to(dtype) * 1000, kSinusoids);
}

/// Turns adjacent pairs of channels, in fp32. A complex product does that in one kernel.
at::Tensor rotate(const at::Tensor& x, const at::Tensor& rotary) {
  const at::Tensor pairs = at::view_as_complex(x.to(at::kFloat).unflatten(-1, {-1, 2}));
  return at::view_as_real(pairs * rotary).flatten(-2).to(x.scalar_type());
}

Projections add_projections(torch::nn::Module& block, const std::array<std::string, 5>& names,
                            const FluxOptions& options) {
  const std::int64_t size = width(options);
  return {.query = add_linear(block, "attn." + names[0], size, size),
          .key = add_linear(block, "attn." + names[1], size, size),
          .value = add_linear(block, "attn." + names[2], size, size),
          .query_norm = add<RmsNorm>(block, "attn." + names[3], options.attention_head_dim, kNormEps),
          .key_norm = add<RmsNorm>(block, "attn." + names[4], options.attention_head_dim, kNormEps),
          .heads = options.num_attention_heads};
}

/// This says how the conditioning steers one residual branch.
class Modulation {
 public:
  /// `values` holds shift, scale and gate, in that order.
  explicit Modulation(const at::Tensor& values) : parts_(values.chunk(3, -1)) {}

  [[nodiscard]] at::Tensor enter(const at::Tensor& x) const { return modulate(x, parts_[0], parts_[1]); }
  [[nodiscard]] at::Tensor leave(const at::Tensor& x, const at::Tensor& branch) const {
    return at::addcmul(x, branch, parts_[2]);
  }

 private:
  std::vector<at::Tensor> parts_;
};

struct Heads {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
};

Heads project(const Projections& layers, const at::Tensor& x) {
  const at::Tensor query = split_heads(layers.query->forward(x), layers.heads);
  const at::Tensor key = split_heads(layers.key->forward(x), layers.heads);
  const at::Tensor value = split_heads(layers.value->forward(x), layers.heads);
  return {layers.query_norm->forward(query), layers.key_norm->forward(key), value};
}

at::Tensor rotate_and_attend(const Heads& heads, const at::Tensor& rotary) {
  return attend(rotate(heads.query, rotary), rotate(heads.key, rotary), heads.value);
}

/// Says whether backward through `layer` and the gate after it needs neither's input, as in a frozen model. A block's
/// second run may then stop before them, which saves a third or more of its products. The clamp of fp16 does need its
/// input.
bool needs_no_input(const LinearLayer& layer, const at::Tensor& modulation) {
  return !layer.adapter && !layer.weight.requires_grad() && !modulation.requires_grad() &&
         modulation.scalar_type() != at::kHalf;
}

} // namespace

at::Tensor rotary_table(const at::Tensor& image_ids, std::int64_t text_tokens, const std::vector<std::int64_t>& axes) {
  const at::Tensor ids = at::constant_pad_nd(image_ids.to(at::kDouble), {0, 0, text_tokens, 0});
  std::vector<at::Tensor> parts;
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    const at::Tensor exponents = at::arange(0, axes[axis], 2, ids.options()) / axes[axis];
    parts.push_back(ids.narrow(1, static_cast<std::int64_t>(axis), 1) / at::pow(kLongestPeriod, exponents));
  }
  const at::Tensor angles = at::cat(parts, 1).unsqueeze(1);
  return at::view_as_complex(at::stack({angles.cos(), angles.sin()}, -1).to(at::kFloat));
}

at::Tensor modulate(const at::Tensor& x, const at::Tensor& shift, const at::Tensor& scale) {
  return at::addcmul(shift, at::layer_norm(x, {x.size(-1)}, {}, {}, kNormEps), scale + 1);
}

Conditioning::Conditioning(const FluxOptions& options)
    : timestep_(add<Embedder>(*this, "timestep_embedder", kSinusoids, width(options))),
      guidance_(options.guidance_embeds ? add<Embedder>(*this, "guidance_embedder", kSinusoids, width(options))
                                        : nullptr),
      pooled_(add<Embedder>(*this, "text_embedder", options.pooled_projection_dim, width(options))) {}

at::Tensor Conditioning::forward(const FluxInputs& inputs) const {
  const at::ScalarType dtype = timestep_->first->weight.scalar_type();
  at::Tensor sum = timestep_->forward(rounded_sinusoids(inputs.timestep, dtype));
  if (guidance_) {
    TORCH_CHECK(inputs.guidance.defined(), "this FLUX model has guidance_embeds, so FluxInputs::guidance must be set");
    sum = sum + guidance_->forward(rounded_sinusoids(inputs.guidance, dtype));
  }
  return at::silu(sum + pooled_->forward(inputs.pooled)).unsqueeze(1);
}

DoubleBlock::DoubleBlock(const FluxOptions& options)
    : image_modulation_(add_linear(*this, "norm1.linear", width(options), 6 * width(options))),
      text_modulation_(add_linear(*this, "norm1_context.linear", width(options), 6 * width(options))),
      image_(add_projections(*this, {"to_q", "to_k", "to_v", "norm_q", "norm_k"}, options)),
      text_(
          add_projections(*this, {"add_q_proj", "add_k_proj", "add_v_proj", "norm_added_q", "norm_added_k"}, options)) {
  const std::int64_t size = width(options);
  image_tail_.attention_out = add_linear(*this, "attn.to_out.0", size, size);
  text_tail_.attention_out = add_linear(*this, "attn.to_add_out", size, size);
  image_tail_.expand = add_linear(*this, "ff.net.0.proj", size, kExpansion * size);
  image_tail_.contract = add_linear(*this, "ff.net.2", kExpansion * size, size);
  text_tail_.expand = add_linear(*this, "ff_context.net.0.proj", size, kExpansion * size);
  text_tail_.contract = add_linear(*this, "ff_context.net.2", kExpansion * size, size);
}

// A block passes its modulation among the body's inputs, so that a second run needs none of the modulation's weights.
// They are a third of a block, and those of a frozen model then stay off the device in backward.
DoubleBlock::Streams DoubleBlock::forward(const Streams& streams, const Context& context) const {
  const at::Tensor for_image = context.modulation(image_modulation_);
  const at::Tensor for_text = context.modulation(text_modulation_);
  const bool stops_early = context.recompute && needs_no_input(*image_tail_.contract, for_image) &&
                           needs_no_input(*text_tail_.contract, for_text);
  const std::vector<at::Tensor> outputs =
      run_body([block = share(*this), rotary = context.rotary,
                stops_early](const auto& inputs) { return block->body(inputs, rotary, stops_early); },
               {streams.image, streams.text, for_image, for_text}, context.recompute);
  if (!stops_early) {
    return {outputs[0], outputs[1]};
  }
  return {image_tail_.finish(outputs[0], outputs[2], for_image.chunk(2, -1)[1]),
          text_tail_.finish(outputs[1], outputs[3], for_text.chunk(2, -1)[1])};
}

std::vector<at::Tensor> DoubleBlock::body(const std::vector<at::Tensor>& inputs, const at::Tensor& rotary,
                                          bool stops_early) const {
  at::Tensor image = inputs[0];
  at::Tensor text = inputs[1];
  // The first half of each steers attention, and the second the feed-forward.
  const std::vector<at::Tensor> image_halves = inputs[2].chunk(2, -1);
  const std::vector<at::Tensor> text_halves = inputs[3].chunk(2, -1);
  const Modulation for_image(image_halves[0]);
  const Modulation for_text(text_halves[0]);
  const Heads of_image = project(image_, for_image.enter(image));
  const Heads of_text = project(text_, for_text.enter(text));
  const Heads joint = {at::cat({of_text.query, of_image.query}, 1), at::cat({of_text.key, of_image.key}, 1),
                       at::cat({of_text.value, of_image.value}, 1)};
  const std::vector<at::Tensor> attended =
      rotate_and_attend(joint, rotary).split_with_sizes({text.size(1), image.size(1)}, 1);
  // A linear layer fuses its bias only for a contiguous input.
  image = for_image.leave(image, image_tail_.attention_out->forward(attended[1].contiguous()));
  text = for_text.leave(text, text_tail_.attention_out->forward(attended[0].contiguous()));
  if (stops_early) {
    return {image, text, image_tail_.widen(image, image_halves[1]), text_tail_.widen(text, text_halves[1])};
  }
  return {image_tail_.finish(image, image_tail_.widen(image, image_halves[1]), image_halves[1]),
          clamp_fp16(text_tail_.finish(text, text_tail_.widen(text, text_halves[1]), text_halves[1]))};
}

at::Tensor DoubleBlock::Tail::widen(const at::Tensor& x, const at::Tensor& steering) const {
  return at::gelu(expand->forward(Modulation(steering).enter(x)), "tanh");
}

at::Tensor DoubleBlock::Tail::finish(const at::Tensor& x, const at::Tensor& wide, const at::Tensor& steering) const {
  return Modulation(steering).leave(x, contract->forward(wide));
}

SingleBlock::SingleBlock(const FluxOptions& options)
    : modulation_(add_linear(*this, "norm.linear", width(options), 3 * width(options))),
      projections_(add_projections(*this, {"to_q", "to_k", "to_v", "norm_q", "norm_k"}, options)),
      expand_(add_linear(*this, "proj_mlp", width(options), kExpansion * width(options))),
      out_(add_linear(*this, "proj_out", (1 + kExpansion) * width(options), width(options))) {}

at::Tensor SingleBlock::forward(const at::Tensor& tokens, const Context& context) const {
  const at::Tensor steering = context.modulation(modulation_);
  const bool stops_early = context.recompute && needs_no_input(*out_, steering);
  const auto body = [block = share(*this), rotary = context.rotary, stops_early](const auto& inputs) {
    const at::Tensor wide = block->widen(inputs[0], inputs[1], rotary);
    return std::vector{stops_early ? wide : block->finish(inputs[0], wide, inputs[1])};
  };
  const at::Tensor output = run_body(body, {tokens, steering}, context.recompute)[0];
  return stops_early ? finish(tokens, output, steering) : output;
}

at::Tensor SingleBlock::widen(const at::Tensor& tokens, const at::Tensor& steering, const at::Tensor& rotary) const {
  const at::Tensor x = Modulation(steering).enter(tokens);
  const at::Tensor attended = rotate_and_attend(project(projections_, x), rotary);
  return at::cat({attended, at::gelu(expand_->forward(x), "tanh")}, 2);
}

at::Tensor SingleBlock::finish(const at::Tensor& tokens, const at::Tensor& wide, const at::Tensor& steering) const {
  return clamp_fp16(Modulation(steering).leave(tokens, out_->forward(wide)));
}

} // namespace dt::diffusion::flux
