#include "examples/diffusion/models/layers.h"

#include <ATen/CPUGeneratorImpl.h>

#include <array>
#include <cmath>
#include <string_view>

#include "dt/empty.h"
#include "examples/support/random.h"

namespace dt::diffusion {
namespace {

struct NamedActivation {
  std::string_view name;
  Activation function;
};

constexpr std::array<NamedActivation, 6> kActivations = {{
    {"quick_gelu", [](const at::Tensor& x) { return x * at::sigmoid(x * 1.702); }},
    {"gelu", [](const at::Tensor& x) { return at::gelu(x); }},
    {"gelu_new", [](const at::Tensor& x) { return at::gelu(x, "tanh"); }},
    {"gelu_pytorch_tanh", [](const at::Tensor& x) { return at::gelu(x, "tanh"); }},
    {"relu", [](const at::Tensor& x) { return at::relu(x); }},
    {"silu", [](const at::Tensor& x) { return at::silu(x); }},
}};

} // namespace

void attach(torch::nn::Module& parent, const std::string& path, std::shared_ptr<torch::nn::Module> child) {
  torch::nn::Module* container = &parent;
  std::size_t start = 0;
  for (std::size_t dot = path.find('.'); dot != std::string::npos; dot = path.find('.', start)) {
    const std::string name = path.substr(start, dot - start);
    const auto children = container->named_children();
    container = children.contains(name) ? children[name].get()
                                        : container->register_module(name, std::make_shared<torch::nn::Module>()).get();
    start = dot + 1;
  }
  container->register_module(path.substr(start), std::move(child));
}

std::vector<at::Tensor> run_body(Recomputable body, const std::vector<at::Tensor>& inputs, bool again) {
  return again ? recompute(std::move(body), inputs) : body(inputs);
}

Linear add_linear(torch::nn::Module& parent, const std::string& path, std::int64_t in, std::int64_t out, bool bias) {
  return add<LinearLayer>(parent, path, torch::nn::LinearOptions(in, out).bias(bias));
}

Embedding add_embedding(torch::nn::Module& parent, const std::string& path, std::int64_t entries, std::int64_t width) {
  return add<torch::nn::EmbeddingImpl>(parent, path, entries, width);
}

Conv add_conv(torch::nn::Module& parent, const std::string& path, std::int64_t in, std::int64_t out,
              std::int64_t kernel, std::int64_t stride) {
  return add<torch::nn::Conv2dImpl>(parent, path,
                                    torch::nn::Conv2dOptions(in, out, kernel).padding(kernel / 2).stride(stride));
}

GroupNorm add_group_norm(torch::nn::Module& parent, const std::string& path, std::int64_t channels, std::int64_t groups,
                         double eps) {
  return add<torch::nn::GroupNormImpl>(parent, path, torch::nn::GroupNormOptions(groups, channels).eps(eps));
}

LayerNorm add_layer_norm(torch::nn::Module& parent, const std::string& path, std::int64_t width, double eps) {
  return add<torch::nn::LayerNormImpl>(parent, path, torch::nn::LayerNormOptions({width}).eps(eps));
}

Embedder::Embedder(std::int64_t in, std::int64_t out)
    : first(add_linear(*this, "linear_1", in, out)), second(add_linear(*this, "linear_2", out, out)) {}

at::Tensor Embedder::forward(const at::Tensor& x) const {
  return second->forward(at::silu(first->forward(x.to(first->weight.scalar_type()))));
}

at::Tensor sinusoids(const at::Tensor& positions, std::int64_t width) {
  constexpr double kLongestPeriod = 10000;
  const std::int64_t half = width / 2;
  const at::Tensor column = positions.to(at::kFloat).unsqueeze(1);
  const at::Tensor angles = column * at::exp(at::arange(half, column.options()) * -std::log(kLongestPeriod) / half);
  return at::cat({angles.cos(), angles.sin()}, 1);
}

at::Tensor add_empty_parameter(torch::nn::Module& parent, const std::string& name, at::IntArrayRef shape) {
  const at::Tensor parameter = parent.register_parameter(name, at::empty(shape));
  const BuildEmpty empty;
  const at::NoGradGuard no_grad;
  return parameter.normal_(); // Under BuildEmpty this drops the memory.
}

StoredTensor computed(std::vector<std::int64_t> shape, std::string origin, std::function<at::Tensor()> make) {
  return {.shape = std::move(shape), .dtype = at::kFloat, .read = std::move(make), .origin = std::move(origin)};
}

StoredTensor stored_zeros(const std::vector<std::int64_t>& shape, std::string origin) {
  return computed(shape, std::move(origin), [shape] { return at::zeros(shape, at::kFloat); });
}

at::Generator generator_for(std::uint64_t seed, const std::string& name) {
  for (const char letter : name) {
    seed = examples::derive_seed(seed, static_cast<unsigned char>(letter));
  }
  return at::make_generator<at::CPUGeneratorImpl>(seed);
}

RmsNorm::RmsNorm(std::int64_t width, double eps)
    : weight_(register_parameter("weight", at::ones({width}))), eps_(eps) {}

at::Tensor RmsNorm::forward(const at::Tensor& x) const {
  return at::rms_norm(x, {x.size(-1)}, weight_, eps_);
}

at::Tensor split_heads(const at::Tensor& x, std::int64_t heads) {
  return x.unflatten(-1, {heads, -1});
}

at::Tensor attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                  const AttentionOptions& options) {
  // The fused kernels need four dimensions, one type, and a last stride of 1. They read these views without a copy.
  return at::scaled_dot_product_attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2),
                                          options.bias, /*dropout_p=*/0.0, options.causal, options.scale)
      .transpose(1, 2)
      .flatten(2);
}

at::Tensor clamp_fp16(const at::Tensor& x) {
  constexpr double kLargest = 65504;
  return x.scalar_type() == at::kHalf ? x.clamp(-kLargest, kLargest) : x;
}

Activation find_activation(const std::string& name) {
  for (const NamedActivation& activation : kActivations) {
    if (activation.name == name) {
      return activation.function;
    }
  }
  return nullptr;
}

std::string unknown_activation(const std::string& name) {
  std::string problem = "asks for " + name + ", but the supported activations are ";
  for (const NamedActivation& activation : kActivations) {
    problem.append(activation.name).append(&activation == &kActivations.back() ? "" : ", ");
  }
  return problem;
}

} // namespace dt::diffusion
