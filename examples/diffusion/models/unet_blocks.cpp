#include "examples/diffusion/models/unet_blocks.h"

#include <string>

namespace dt::diffusion::unet {
namespace {

/// A transformer's norms do not follow norm_eps.
constexpr double kEntryEps = 1e-6;
constexpr double kTokenEps = 1e-5;
constexpr std::int64_t kExpansion = 4;

struct Attention : torch::nn::Module {
  Attention(std::int64_t width, std::int64_t source_width, std::int64_t head_count)
      : query(add_linear(*this, "to_q", width, width, /*bias=*/false)),
        key(add_linear(*this, "to_k", source_width, width, /*bias=*/false)),
        value(add_linear(*this, "to_v", source_width, width, /*bias=*/false)),
        out(add_linear(*this, "to_out.0", width, width)),
        heads(head_count) {}

  [[nodiscard]] at::Tensor forward(const at::Tensor& x, const at::Tensor& source) const {
    const at::Tensor q = split_heads(query->forward(x), heads);
    const at::Tensor k = split_heads(key->forward(source), heads);
    const at::Tensor v = split_heads(value->forward(source), heads);
    return out->forward(attend(q, k, v));
  }

  Linear query;
  Linear key;
  Linear value;
  Linear out;
  std::int64_t heads;
};

} // namespace

Resnet::Resnet(const UnetOptions& options, std::int64_t in, std::int64_t out)
    : time_(add_linear(*this, "time_emb_proj", time_width(options), out)),
      norm1_(add_group_norm(*this, "norm1", in, options.norm_num_groups, options.norm_eps)),
      conv1_(add_conv(*this, "conv1", in, out)),
      norm2_(add_group_norm(*this, "norm2", out, options.norm_num_groups, options.norm_eps)),
      conv2_(add_conv(*this, "conv2", out, out)),
      shortcut_(in == out ? nullptr : add_conv(*this, "conv_shortcut", in, out, 1)) {}

at::Tensor Resnet::forward(const at::Tensor& x, const at::Tensor& skip, const Context& context) const {
  // The body joins the skip itself, so that recomputation keeps no second copy of it.
  std::vector<at::Tensor> inputs = {time_->forward(context.time), x};
  if (skip.defined()) {
    inputs.push_back(skip);
  }
  return run_body([resnet = share(*this)](const auto& in) { return std::vector{resnet->body(in)}; }, inputs,
                  context.recompute)[0];
}

at::Tensor Resnet::body(const std::vector<at::Tensor>& inputs) const {
  const at::Tensor x = inputs.size() == 2 ? inputs[1] : at::cat({inputs[1], inputs[2]}, 1);
  // One statement a step frees each tensor early when sampling.
  at::Tensor branch = at::silu(norm1_->forward(x));
  branch = conv1_->forward(branch);
  branch = branch + inputs[0].unsqueeze(2).unsqueeze(3);
  branch = at::silu(norm2_->forward(branch));
  branch = conv2_->forward(branch);
  return (shortcut_ ? shortcut_->forward(x) : x) + branch;
}

struct Transformer::Block : torch::nn::Module {
  Block(std::int64_t width, std::int64_t text_width, std::int64_t heads)
      : norm1(add_layer_norm(*this, "norm1", width, kTokenEps)),
        to_itself(add<Attention>(*this, "attn1", width, width, heads)),
        norm2(add_layer_norm(*this, "norm2", width, kTokenEps)),
        to_text(add<Attention>(*this, "attn2", width, text_width, heads)),
        norm3(add_layer_norm(*this, "norm3", width, kTokenEps)),
        expand(add_linear(*this, "ff.net.0.proj", width, 2 * kExpansion * width)),
        contract(add_linear(*this, "ff.net.2", kExpansion * width, width)) {}

  [[nodiscard]] at::Tensor forward(const at::Tensor& tokens, const at::Tensor& text) const {
    at::Tensor x = norm1->forward(tokens);
    x = tokens + to_itself->forward(x, x);
    x = x + to_text->forward(norm2->forward(x), text);
    const std::vector<at::Tensor> value_gate = expand->forward(norm3->forward(x)).chunk(2, -1);
    return x + contract->forward(value_gate[0] * at::gelu(value_gate[1]));
  }

  LayerNorm norm1;
  std::shared_ptr<Attention> to_itself;
  LayerNorm norm2;
  std::shared_ptr<Attention> to_text;
  LayerNorm norm3;
  Linear expand;
  Linear contract;
};

Transformer::Transformer(const UnetOptions& options, std::size_t level) {
  const std::int64_t width = options.block_out_channels[level];
  const auto add_projection = [&](const std::string& path) {
    return options.use_linear_projection ? Projection{.linear = add_linear(*this, path, width, width)}
                                         : Projection{.conv = add_conv(*this, path, width, width, 1)};
  };
  norm_ = add_group_norm(*this, "norm", width, options.norm_num_groups, kEntryEps);
  in_ = add_projection("proj_in");
  blocks_ = add_list<Block>(*this, "transformer_blocks", at_level(options.transformer_layers_per_block, level), width,
                            options.cross_attention_dim, at_level(options.attention_head_dim, level));
  out_ = add_projection("proj_out");
}

at::Tensor Transformer::forward(const at::Tensor& x, const Context& context) const {
  const auto to_tokens = [](const at::Tensor& image) { return image.flatten(2).transpose(1, 2).contiguous(); };
  const auto to_image = [&](const at::Tensor& tokens) { return tokens.transpose(1, 2).contiguous().view(x.sizes()); };
  at::Tensor tokens = norm_->forward(x);
  tokens = in_.conv ? to_tokens(in_.conv->forward(tokens)) : in_.linear->forward(to_tokens(tokens));
  for (const auto& block : blocks_) {
    tokens = run_body([block](const auto& in) { return std::vector{block->forward(in[0], in[1])}; },
                      {tokens, context.text}, context.recompute)[0];
  }
  return x + (out_.conv ? out_.conv->forward(to_image(tokens)) : to_image(out_.linear->forward(tokens)));
}

at::Tensor Layer::forward(const at::Tensor& x, const at::Tensor& skip, const Context& context) const {
  const at::Tensor result = resnet->forward(x, skip, context);
  return transformer ? transformer->forward(result, context) : result;
}

Stem::Stem(const UnetOptions& options) {
  const std::vector<std::int64_t>& channels = options.conditioning_embedding_out_channels;
  convs_.push_back(add_conv(*this, "conv_in", options.conditioning_channels, channels.front()));
  for (std::size_t i = 0; i + 1 < channels.size(); ++i) {
    convs_.push_back(add_conv(*this, c10::str("blocks.", 2 * i), channels[i], channels[i]));
    convs_.push_back(add_conv(*this, c10::str("blocks.", (2 * i) + 1), channels[i], channels[i + 1], 3, 2));
  }
  out_ = add_conv(*this, "conv_out", channels.back(), options.block_out_channels.front());
}

at::Tensor Stem::forward(const at::Tensor& image, const Context& context) const {
  return run_body([stem = share(*this)](const auto& in) { return std::vector{stem->body(in[0])}; }, {image},
                  context.recompute)[0];
}

at::Tensor Stem::body(const at::Tensor& image) const {
  at::Tensor x = image.to(out_->weight.scalar_type()).contiguous();
  for (const Conv& conv : convs_) {
    x = at::silu(conv->forward(x));
  }
  return out_->forward(x);
}

} // namespace dt::diffusion::unet
