#include "examples/diffusion/models/clip.h"

#include <algorithm>
#include <span>
#include <string_view>

#include "examples/diffusion/models/config_file.h"
#include "examples/diffusion/models/format.h"
#include "examples/diffusion/models/layers.h"

namespace dt::diffusion {
namespace {

constexpr const char* kProjectingClass = "CLIPTextModelWithProjection";
constexpr const char* kTable = "text_model.embeddings.token_embedding.weight";
/// This id is no token: early configs all gave it, so transformers takes it to mean the largest one in the text.
constexpr std::int64_t kLegacyEndToken = 2;

void check_options(const ClipOptions& options, const OptionChecks& checks) {
  checks.size("vocab_size", options.vocab_size);
  checks.size("hidden_size", options.hidden_size);
  checks.size("intermediate_size", options.intermediate_size);
  checks.size("projection_dim", options.projection_dim);
  checks.depth("num_hidden_layers", options.num_hidden_layers);
  checks.size("num_attention_heads", options.num_attention_heads);
  checks.size("max_position_embeddings", options.max_position_embeddings);
  checks.require(options.hidden_size % options.num_attention_heads == 0, "hidden_size",
                 c10::str("is ", options.hidden_size, ", which \"num_attention_heads\", ", options.num_attention_heads,
                          ", must divide"));
  checks.require(find_activation(options.hidden_act) != nullptr, "hidden_act", unknown_activation(options.hidden_act));
  checks.require(options.layer_norm_eps >= 0, "layer_norm_eps", "must not be negative");
}

/// Version 5 of transformers drops the prefix. Every version reads the names that have it.
std::string without_prefix(const std::string& name) {
  constexpr std::string_view kPrefix = "text_model.";
  return name.starts_with(kPrefix) ? name.substr(kPrefix.size()) : name;
}

LayerNorm add_norm(torch::nn::Module& parent, const std::string& path, const ClipOptions& options) {
  return add_layer_norm(parent, path, options.hidden_size, options.layer_norm_eps);
}

/// Gives what keeps each token from attending to later ones, and to padding: [batch, 1, tokens, tokens].
at::Tensor masking_bias(const at::Tensor& attention_mask, at::ScalarType dtype) {
  const at::Tensor places = at::arange(attention_mask.size(1), attention_mask.options().dtype(at::kLong));
  const at::Tensor seen = places.le(places.unsqueeze(1)) * attention_mask.ne(0).unsqueeze(1).unsqueeze(1);
  return seen.to(dtype).log();
}

struct Block : torch::nn::Module {
  explicit Block(const ClipOptions& options)
      : norm1(add_norm(*this, "layer_norm1", options)),
        query(add_linear(*this, "self_attn.q_proj", options.hidden_size, options.hidden_size)),
        key(add_linear(*this, "self_attn.k_proj", options.hidden_size, options.hidden_size)),
        value(add_linear(*this, "self_attn.v_proj", options.hidden_size, options.hidden_size)),
        out(add_linear(*this, "self_attn.out_proj", options.hidden_size, options.hidden_size)),
        norm2(add_norm(*this, "layer_norm2", options)),
        expand(add_linear(*this, "mlp.fc1", options.hidden_size, options.intermediate_size)),
        contract(add_linear(*this, "mlp.fc2", options.intermediate_size, options.hidden_size)),
        activation(find_activation(options.hidden_act)),
        heads(options.num_attention_heads) {}

  /// `bias`, if defined, stands for the causal mask.
  [[nodiscard]] at::Tensor forward(const at::Tensor& input, const at::Tensor& bias) const {
    const at::Tensor normed = norm1->forward(input);
    const at::Tensor q = split_heads(query->forward(normed), heads);
    const at::Tensor k = split_heads(key->forward(normed), heads);
    const at::Tensor v = split_heads(value->forward(normed), heads);
    const at::Tensor attended = bias.defined() ? attend(q, k, v, {.bias = bias}) : attend(q, k, v, {.causal = true});
    const at::Tensor x = input + out->forward(attended);
    return x + contract->forward(activation(expand->forward(norm2->forward(x))));
  }

  LayerNorm norm1;
  Linear query;
  Linear key;
  Linear value;
  Linear out;
  LayerNorm norm2;
  Linear expand;
  Linear contract;
  Activation activation;
  std::int64_t heads;
};

struct ClipModule : RecomputingModule {
  explicit ClipModule(const ClipOptions& given)
      : options(given),
        tokens(add_embedding(*this, "text_model.embeddings.token_embedding", options.vocab_size, options.hidden_size)),
        positions(add_embedding(*this, "text_model.embeddings.position_embedding", options.max_position_embeddings,
                                options.hidden_size)),
        blocks(add_list<Block>(*this, "text_model.encoder.layers", options.num_hidden_layers, options)),
        final_norm(add_norm(*this, "text_model.final_layer_norm", options)),
        projection(options.with_projection ? add_linear(*this, "text_projection", options.hidden_size,
                                                        options.projection_dim, /*bias=*/false)
                                           : nullptr) {}

  [[nodiscard]] at::Tensor embed(const at::Tensor& ids) const {
    if (!added.defined()) {
      return tokens->forward(ids);
    }
    const at::Tensor known = tokens->forward(ids.clamp_max(options.vocab_size - 1));
    const at::Tensor places = ids - first_added;
    const at::Tensor rows = places.clamp(0, added.size(0) - 1);
    return at::where(rows.eq(places).unsqueeze(2), at::embedding(added, rows).to(known.scalar_type()), known);
  }

  [[nodiscard]] ClipOutput forward(const at::Tensor& ids, const at::Tensor& attention_mask,
                                   std::int64_t skipped_layers) const {
    TORCH_CHECK(ids.dim() == 2 && ids.size(1) <= options.max_position_embeddings, "CLIP takes [batch, at most ",
                options.max_position_embeddings, "] ids, but got ", ids.sizes());
    at::Tensor x = embed(ids);
    x = x + positions->forward(at::arange(ids.size(1), ids.options()));
    const at::Tensor bias = attention_mask.defined() ? masking_bias(attention_mask, x.scalar_type()) : at::Tensor();
    at::Tensor penultimate;
    for (const auto& block : std::span(blocks).first(blocks.size() - skipped_layers)) {
      penultimate = x;
      const auto body = [block, bias](const auto& in) { return std::vector{block->forward(in[0], bias)}; };
      x = run_body(body, {x}, recompute)[0];
    }
    x = final_norm->forward(x);
    // Of equal entries argmax takes the first, so padding with the end token does no harm.
    const at::Tensor marks = options.eos_token_id == kLegacyEndToken ? ids : ids.eq(options.eos_token_id).to(at::kInt);
    const at::Tensor ends = marks.argmax(1).view({-1, 1, 1}).expand({-1, 1, options.hidden_size});
    const at::Tensor pooled = x.gather(1, ends).squeeze(1);
    return {.last_hidden_state = x,
            .pooled = pooled,
            .penultimate_hidden_state = penultimate,
            .projected = projection ? projection->forward(pooled) : at::Tensor()};
  }

  ClipOptions options;
  Embedding tokens;
  Embedding positions;
  std::vector<std::shared_ptr<Block>> blocks;
  LayerNorm final_norm;
  Linear projection; // It is null without with_projection.
  at::Tensor added;  // It is the parameter of AddedTokens, if there are any.
  std::int64_t first_added = 0;
};

} // namespace

ClipOptions ClipEncoder::read_options(const ConfigSource& source) {
  const ConfigFile config(source, "config.json");
  config.require_one_of("architectures", {"CLIPTextModel", kProjectingClass});
  config.require_one_of("model_type", {"clip_text_model"});
  ClipOptions options;
  config.read({{"vocab_size", &options.vocab_size},
               {"hidden_size", &options.hidden_size},
               {"intermediate_size", &options.intermediate_size},
               {"num_hidden_layers", &options.num_hidden_layers},
               {"num_attention_heads", &options.num_attention_heads},
               {"max_position_embeddings", &options.max_position_embeddings},
               {"hidden_act", &options.hidden_act},
               {"layer_norm_eps", &options.layer_norm_eps},
               {"eos_token_id", &options.eos_token_id},
               {"projection_dim", &options.projection_dim}});
  std::vector<std::string> architectures;
  config.read({{"architectures", &architectures}});
  options.with_projection = std::ranges::count(architectures, kProjectingClass) > 0;
  check_options(options, config.checks());
  return options;
}

ClipEncoder::ClipEncoder(const ClipOptions& options)
    : ModelWith(options, std::make_shared<ClipModule>(options), {.stem = kTransformersStem, .alias = without_prefix}) {}

ClipOutput ClipEncoder::forward(const at::Tensor& ids, const at::Tensor& attention_mask,
                                std::int64_t skipped_layers) const {
  return module().as<ClipModule>()->forward(ids, attention_mask, skipped_layers);
}

AddedTokens::AddedTokens(const ClipEncoder& encoder, std::int64_t first_id, std::int64_t count)
    : module_(std::make_shared<torch::nn::Module>()), first_id_(first_id) {
  ClipModule& clip = *encoder.module().as<ClipModule>();
  TORCH_CHECK(!clip.added.defined(), "this encoder has AddedTokens already");
  TORCH_CHECK(count > 0 && first_id >= 0 && first_id <= clip.options.vocab_size, "cannot add ", count,
              " tokens from id ", first_id, " to a table of ", clip.options.vocab_size);
  clip.added = add_empty_parameter(*module_, "weight", {count, clip.options.hidden_size});
  clip.first_added = first_id;
}

Weights AddedTokens::initial_weights(const Weights& encoder,
                                     const std::vector<std::vector<std::int64_t>>& initializers) const {
  const std::vector<std::int64_t> shape = module_->parameters().front().sizes().vec();
  TORCH_CHECK(std::ssize(initializers) == shape[0] &&
                  std::ranges::none_of(initializers, [](const auto& ids) { return ids.empty(); }),
              "each of the ", shape[0], " added tokens needs an id to start from");
  Weights weights;
  weights.set("weight", computed(shape, "the added tokens' initial rows", [table = encoder.at(kTable), initializers] {
                const at::Tensor known = table.read();
                std::vector<at::Tensor> rows;
                for (const std::vector<std::int64_t>& ids : initializers) {
                  rows.push_back(known.index_select(0, at::tensor(ids, at::kLong)).to(at::kFloat).mean(0));
                }
                return at::stack(rows);
              }));
  return weights;
}

Weights AddedTokens::merge(const Weights& encoder, const Weights& added) const {
  const StoredTensor& table = encoder.at(kTable);
  Weights weights = encoder;
  weights.set(kTable, {.shape = {std::max(table.shape[0], first_id_ + added.at("weight").shape[0]), table.shape[1]},
                       .dtype = table.dtype,
                       .read =
                           [table, rows = added.at("weight"), first = first_id_] {
                             const at::Tensor known = table.read();
                             return at::cat({known.slice(0, 0, first), rows.read().to(table.dtype),
                                             known.slice(0, first + rows.shape[0])});
                           },
                       .origin = table.origin});
  return weights;
}

} // namespace dt::diffusion
