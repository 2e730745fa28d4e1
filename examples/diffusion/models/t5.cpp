#include "examples/diffusion/models/t5.h"

#include <cmath>
#include <string_view>

#include "examples/diffusion/models/config_file.h"
#include "examples/diffusion/models/format.h"
#include "examples/diffusion/models/layers.h"

namespace dt::diffusion {
namespace {

constexpr std::string_view kGated = "gated-";

void check_options(const T5Options& options, const OptionChecks& checks) {
  checks.size("vocab_size", options.vocab_size);
  checks.size("d_model", options.d_model);
  checks.size("d_kv", options.d_kv);
  checks.size("d_ff", options.d_ff);
  checks.depth("num_layers", options.num_layers);
  checks.size("num_heads", options.num_heads);
  checks.size("relative_attention_num_buckets", options.relative_attention_num_buckets);
  checks.require(options.relative_attention_num_buckets >= 4, "relative_attention_num_buckets", "must be at least 4");
  checks.require(options.relative_attention_max_distance > options.relative_attention_num_buckets / 4,
                 "relative_attention_max_distance", "must exceed a quarter of \"relative_attention_num_buckets\"");
  checks.require(options.layer_norm_epsilon >= 0, "layer_norm_epsilon", "must not be negative");
  checks.require(find_activation(options.dense_act_fn) != nullptr, "dense_act_fn",
                 "or \"feed_forward_proj\" " + unknown_activation(options.dense_act_fn));
}

/// The embedding has two names, and a file may hold either.
std::string tied_name(const std::string& name) {
  return name == "shared.weight" ? "encoder.embed_tokens.weight" : name;
}

/// Gives the bucket of each query's distance to each key. Half the buckets are for keys after the query; of each half,
/// the first half count exactly, and the rest grow logarithmically.
at::Tensor position_buckets(const at::Tensor& ids, const T5Options& options) {
  const std::int64_t each_way = options.relative_attention_num_buckets / 2;
  const std::int64_t exact = each_way / 2;
  const double span =
      std::log(static_cast<double>(options.relative_attention_max_distance) / static_cast<double>(exact));
  const at::Tensor positions = at::arange(ids.size(1), ids.options().dtype(at::kLong));
  const at::Tensor offset = positions - positions.unsqueeze(1);
  const at::Tensor distance = offset.abs();
  // This is in fp32 and in the order in which the model was trained, since some distances lie exactly on a bucket's
  // edge.
  const at::Tensor steps = at::log(distance.clamp_min(exact).to(at::kFloat) / exact) / span * (each_way - exact);
  const at::Tensor far = (steps.to(at::kLong) + exact).clamp_max(each_way - 1);
  return at::where(distance.lt(exact), distance, far) + offset.gt(0).to(at::kLong) * each_way;
}

Linear add_projection(torch::nn::Module& parent, const std::string& path, std::int64_t in, std::int64_t out) {
  return add_linear(parent, path, in, out, /*bias=*/false);
}

struct AttentionLayer : torch::nn::Module {
  AttentionLayer(const T5Options& options, bool first)
      : norm(add<RmsNorm>(*this, "layer_norm", options.d_model, options.layer_norm_epsilon)),
        bias_table(first ? add_embedding(*this, "SelfAttention.relative_attention_bias",
                                         options.relative_attention_num_buckets, options.num_heads)
                         : nullptr),
        query(add_projection(*this, "SelfAttention.q", options.d_model, options.num_heads * options.d_kv)),
        key(add_projection(*this, "SelfAttention.k", options.d_model, options.num_heads * options.d_kv)),
        value(add_projection(*this, "SelfAttention.v", options.d_model, options.num_heads * options.d_kv)),
        out(add_projection(*this, "SelfAttention.o", options.num_heads * options.d_kv, options.d_model)),
        heads(options.num_heads) {}

  [[nodiscard]] at::Tensor forward(const at::Tensor& x, const at::Tensor& bias) const {
    const at::Tensor normed = norm->forward(x);
    const at::Tensor q = split_heads(query->forward(normed), heads);
    const at::Tensor k = split_heads(key->forward(normed), heads);
    const at::Tensor v = split_heads(value->forward(normed), heads);
    return clamp_fp16(x + out->forward(attend(q, k, v, {.bias = bias, .scale = 1.0})));
  }

  std::shared_ptr<RmsNorm> norm;
  Embedding bias_table; // Only the first block has one, which serves them all.
  Linear query;
  Linear key;
  Linear value;
  Linear out;
  std::int64_t heads;
};

struct FeedForwardLayer : torch::nn::Module {
  explicit FeedForwardLayer(const T5Options& options)
      : norm(add<RmsNorm>(*this, "layer_norm", options.d_model, options.layer_norm_epsilon)),
        expand(add_projection(*this, options.is_gated_act ? "DenseReluDense.wi_0" : "DenseReluDense.wi",
                              options.d_model, options.d_ff)),
        gate(options.is_gated_act ? add_projection(*this, "DenseReluDense.wi_1", options.d_model, options.d_ff)
                                  : nullptr),
        contract(add_projection(*this, "DenseReluDense.wo", options.d_ff, options.d_model)),
        activation(find_activation(options.dense_act_fn)) {}

  [[nodiscard]] at::Tensor forward(const at::Tensor& x) const {
    const at::Tensor normed = norm->forward(x);
    const at::Tensor hidden = activation(expand->forward(normed));
    return clamp_fp16(x + contract->forward(gate ? hidden * gate->forward(normed) : hidden));
  }

  std::shared_ptr<RmsNorm> norm;
  Linear expand;
  Linear gate; // It is null without is_gated_act.
  Linear contract;
  Activation activation;
};

struct T5Module : torch::nn::Module {
  struct Block {
    std::shared_ptr<AttentionLayer> attention;
    std::shared_ptr<FeedForwardLayer> feed_forward;
  };

  explicit T5Module(const T5Options& given)
      : options(given), tokens(add_embedding(*this, "shared", options.vocab_size, options.d_model)) {
    for (std::int64_t i = 0; i < options.num_layers; ++i) {
      const std::string path = c10::str("encoder.block.", i, ".layer.");
      blocks.push_back(
          {add<AttentionLayer>(*this, path + "0", options, i == 0), add<FeedForwardLayer>(*this, path + "1", options)});
    }
    final_norm = add<RmsNorm>(*this, "encoder.final_layer_norm", options.d_model, options.layer_norm_epsilon);
  }

  [[nodiscard]] at::Tensor forward(const at::Tensor& ids) const {
    TORCH_CHECK(ids.dim() == 2, "T5 takes [batch, tokens] ids, but got ", ids.sizes());
    at::Tensor x = tokens->forward(ids);
    const at::Tensor bias = blocks.front()
                                .attention->bias_table->forward(position_buckets(ids, options))
                                .permute({2, 0, 1})
                                .contiguous()
                                .unsqueeze(0);
    for (const Block& block : blocks) {
      x = block.feed_forward->forward(block.attention->forward(x, bias));
    }
    return final_norm->forward(x);
  }

  T5Options options;
  Embedding tokens;
  std::vector<Block> blocks;
  std::shared_ptr<RmsNorm> final_norm;
};

} // namespace

T5Options T5Encoder::read_options(const ConfigSource& source) {
  const ConfigFile config(source, "config.json");
  // A whole T5 serves too: its decoder is not read.
  config.require_one_of("architectures", {"T5EncoderModel", "T5Model", "T5ForConditionalGeneration"});
  config.require_one_of("model_type", {"t5"});
  // This field gives the defaults of two others, which win where a file has them.
  std::string feed_forward = "relu";
  config.read({{"feed_forward_proj", &feed_forward}});
  T5Options options;
  options.is_gated_act = feed_forward.starts_with(kGated);
  options.dense_act_fn =
      feed_forward == "gated-gelu" ? "gelu_new" : feed_forward.substr(options.is_gated_act ? kGated.size() : 0);
  config.read({{"vocab_size", &options.vocab_size},
               {"d_model", &options.d_model},
               {"d_kv", &options.d_kv},
               {"d_ff", &options.d_ff},
               {"num_layers", &options.num_layers},
               {"num_heads", &options.num_heads},
               {"relative_attention_num_buckets", &options.relative_attention_num_buckets},
               {"relative_attention_max_distance", &options.relative_attention_max_distance},
               {"layer_norm_epsilon", &options.layer_norm_epsilon},
               {"dense_act_fn", &options.dense_act_fn},
               {"is_gated_act", &options.is_gated_act}});
  check_options(options, config.checks());
  return options;
}

T5Encoder::T5Encoder(const T5Options& options)
    : ModelWith(options, std::make_shared<T5Module>(options), {.stem = kTransformersStem, .alias = tied_name}) {}

at::Tensor T5Encoder::forward(const at::Tensor& ids) const {
  return module().as<T5Module>()->forward(ids);
}

} // namespace dt::diffusion
