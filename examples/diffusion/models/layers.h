#pragma once

#include <ATen/ATen.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "dt/recompute.h"
#include "dt/weights.h"

namespace dt::diffusion {

// An engine moves neighbouring parameters together, so every module adds its layers in the order that forward uses
// them. Members are declared in that order.

/// Registers `child` under a dotted path, such as "to_out.0", and makes the containers on the way.
void attach(torch::nn::Module& parent, const std::string& path, std::shared_ptr<torch::nn::Module> child);

/// Constructs a module under a dotted path.
template <typename Layer, typename... Arguments>
std::shared_ptr<Layer> add(torch::nn::Module& parent, const std::string& path, Arguments&&... arguments) {
  auto layer = std::make_shared<Layer>(std::forward<Arguments>(arguments)...);
  attach(parent, path, layer);
  return layer;
}

/// Constructs `count` equal modules as "<path>.0", "<path>.1" and so on.
template <typename Layer, typename... Arguments>
std::vector<std::shared_ptr<Layer>> add_list(torch::nn::Module& parent, const std::string& path, std::int64_t count,
                                             const Arguments&... arguments) {
  std::vector<std::shared_ptr<Layer>> layers;
  layers.reserve(count);
  for (std::int64_t i = 0; i < count; ++i) {
    layers.push_back(add<Layer>(parent, path + "." + std::to_string(i), arguments...));
  }
  return layers;
}

/// Keeps a block alive for a backward pass that outlives its model's handle.
template <typename Block>
std::shared_ptr<const Block> share(const Block& block) {
  return {block.shared_from_this(), &block};
}

/// This is the base of a model whose blocks can be recomputed.
struct RecomputingModule : torch::nn::Module {
  bool recompute = false;
};

/// Calls `body`, through dt::recompute if `again`.
[[nodiscard]] std::vector<at::Tensor> run_body(Recomputable body, const std::vector<at::Tensor>& inputs, bool again);

/// This is a linear layer that something outside the model, such as a LoRA, may change.
struct LinearLayer : torch::nn::LinearImpl {
  using LinearImpl::LinearImpl;

  [[nodiscard]] at::Tensor forward(const at::Tensor& x) const {
    return adapter ? adapter(*this, x) : at::linear(x, weight, bias);
  }

  /// If set, it computes the layer's output. Its parameters are not the layer's.
  std::function<at::Tensor(const LinearLayer&, const at::Tensor&)> adapter;
};

using Linear = std::shared_ptr<LinearLayer>;
using Conv = std::shared_ptr<torch::nn::Conv2dImpl>;
using GroupNorm = std::shared_ptr<torch::nn::GroupNormImpl>;
using LayerNorm = std::shared_ptr<torch::nn::LayerNormImpl>;
using Embedding = std::shared_ptr<torch::nn::EmbeddingImpl>;

Linear add_linear(torch::nn::Module& parent, const std::string& path, std::int64_t in, std::int64_t out,
                  bool bias = true);
Embedding add_embedding(torch::nn::Module& parent, const std::string& path, std::int64_t entries, std::int64_t width);
/// With a stride of 1 it keeps the height and width.
Conv add_conv(torch::nn::Module& parent, const std::string& path, std::int64_t in, std::int64_t out,
              std::int64_t kernel = 3, std::int64_t stride = 1);
GroupNorm add_group_norm(torch::nn::Module& parent, const std::string& path, std::int64_t channels, std::int64_t groups,
                         double eps);
LayerNorm add_layer_norm(torch::nn::Module& parent, const std::string& path, std::int64_t width, double eps);

/// This is two linear layers with a SiLU between them.
struct Embedder : torch::nn::Module {
  Embedder(std::int64_t in, std::int64_t out);

  [[nodiscard]] at::Tensor forward(const at::Tensor& x) const;

  Linear first;
  Linear second;
};

/// Maps [count] positions to [count, width] cosines and then sines, in fp32.
[[nodiscard]] at::Tensor sinusoids(const at::Tensor& positions, std::int64_t width);

/// Adds a parameter that holds no memory until an engine gives it weights.
[[nodiscard]] at::Tensor add_empty_parameter(torch::nn::Module& parent, const std::string& name, at::IntArrayRef shape);

/// Describes an fp32 tensor that `make` computes when it is read.
[[nodiscard]] StoredTensor computed(std::vector<std::int64_t> shape, std::string origin,
                                    std::function<at::Tensor()> make);
[[nodiscard]] StoredTensor stored_zeros(const std::vector<std::int64_t>& shape, std::string origin);

/// Gives a host generator for one parameter's initial values, which so depend on no other parameter's.
[[nodiscard]] at::Generator generator_for(std::uint64_t seed, const std::string& name);

/// Normalises the last dimension by its root mean square, which is taken in fp32.
class RmsNorm : public torch::nn::Module {
 public:
  RmsNorm(std::int64_t width, double eps);

  [[nodiscard]] at::Tensor forward(const at::Tensor& x) const;

 private:
  at::Tensor weight_;
  double eps_;
};

struct AttentionOptions {
  bool causal = false;
  /// It is added to the scores: [batch or 1, heads or 1, tokens, tokens], contiguous, of the queries' type.
  std::optional<at::Tensor> bias;
  /// It defaults to 1 / sqrt(head width).
  std::optional<double> scale;
};

/// Maps [batch, tokens, heads * width] to [batch, tokens, heads, width].
[[nodiscard]] at::Tensor split_heads(const at::Tensor& x, std::int64_t heads);

/// Takes the results of split_heads, and gives [batch, tokens, heads * width].
[[nodiscard]] at::Tensor attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                const AttentionOptions& options = {});

/// Keeps an fp16 tensor finite, where the published weights are known to overflow. Other types pass unchanged.
[[nodiscard]] at::Tensor clamp_fp16(const at::Tensor& x);

using Activation = at::Tensor (*)(const at::Tensor&);

/// Finds an activation by transformers' name for it. Gives null if there is none such.
[[nodiscard]] Activation find_activation(const std::string& name);
/// Says that find_activation knows no such name, for OptionChecks::require.
[[nodiscard]] std::string unknown_activation(const std::string& name);

} // namespace dt::diffusion
