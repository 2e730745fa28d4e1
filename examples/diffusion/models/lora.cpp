#include "examples/diffusion/models/lora.h"

#include <algorithm>
#include <set>

#include "dt/errors.h"
#include "examples/diffusion/models/layers.h"

namespace dt::diffusion {
namespace {

constexpr const char* kDown = ".lora_A.weight";
constexpr const char* kUp = ".lora_B.weight";
constexpr const char* kMagnitude = "lora_magnitude_vector";

at::Tensor row_lengths(const at::Tensor& weight) {
  return at::linalg_vector_norm(weight, 2, {1}, /*keepdim=*/false, at::kFloat);
}

at::Tensor add_factor(torch::nn::Module& parent, const std::string& path, std::int64_t rows, std::int64_t columns) {
  return add_empty_parameter(*add<torch::nn::Module>(parent, path), "weight", {rows, columns});
}

class Adapter : public torch::nn::Module {
 public:
  Adapter(const LinearLayer& layer, const LoraOptions& options)
      : down_(add_factor(*this, "lora_A", options.rank, layer.weight.size(1))),
        up_(add_factor(*this, "lora_B", layer.weight.size(0), options.rank)),
        magnitude_(options.use_dora ? add_empty_parameter(*this, kMagnitude, {layer.weight.size(0)}) : at::Tensor()),
        scale_(options.alpha / static_cast<double>(options.rank)),
        dropout_(options.dropout) {}

  [[nodiscard]] at::Tensor forward(const LinearLayer& layer, const at::Tensor& x) const {
    const at::Tensor plain = at::linear(x, layer.weight, layer.bias);
    const bool drops = dropout_ > 0 && at::GradMode::is_enabled();
    const at::Tensor kept = drops ? at::dropout(x, dropout_, /*train=*/true) : x;
    const at::Tensor change = at::linear(at::linear(kept.to(down_.scalar_type()), down_), up_);
    // Queries, keys and values must keep one type, whichever of them are adapted, for attention to stay fused.
    if (!magnitude_.defined()) {
      return at::add(plain, change, scale_).to(plain.scalar_type());
    }
    at::Tensor unbiased = plain;
    if (drops) {
      unbiased = at::linear(kept, layer.weight);
    } else if (layer.bias.defined()) {
      unbiased = plain - layer.bias;
    }
    // In 16 bits, a stretch near 1 would lose what has been learnt.
    const at::Tensor stretch = magnitude_.to(at::kFloat) / changed_lengths(layer.weight);
    const at::ScalarType dtype = change.scalar_type();
    return (plain + (stretch - 1).to(dtype) * unbiased + (stretch * scale_).to(dtype) * change).to(plain.scalar_type());
  }

 private:
  /// DoRA takes them as constants.
  [[nodiscard]] at::Tensor changed_lengths(const at::Tensor& weight) const {
    const at::NoGradGuard no_grad;
    return row_lengths(at::add(weight, at::mm(up_, down_), scale_));
  }

  at::Tensor down_;
  at::Tensor up_;
  at::Tensor magnitude_; // It is undefined without DoRA.
  double scale_;
  double dropout_;
};

struct Target {
  std::string path;
  LinearLayer* layer;
};

std::vector<Target> find_targets(const torch::nn::Module& model, const std::vector<std::string>& names) {
  std::vector<Target> targets;
  std::set<std::string> unmatched(names.begin(), names.end());
  std::set<std::string> choices;
  for (const auto& named : model.named_modules("", /*include_self=*/false)) {
    const std::string& path = named.key();
    auto* layer = named.value()->as<LinearLayer>();
    if (layer != nullptr) {
      // A number says little without the name before it.
      choices.insert(path.substr(path.rfind('.', path.find_last_not_of(".0123456789")) + 1));
    }
    for (const std::string& name : names) {
      if (path != name && !path.ends_with("." + name)) {
        continue;
      }
      if (layer == nullptr) {
        throw InputError(c10::str("the LoRA target \"", name, "\" names ", path,
                                  ", which is not a linear layer. Leave it out, or name the linear layers within it."));
      }
      TORCH_CHECK(!layer->adapter, path, " has an adapter already");
      unmatched.erase(name);
      if (targets.empty() || targets.back().layer != layer) {
        targets.push_back({path, layer});
      }
    }
  }
  if (!unmatched.empty()) {
    throw InputError(c10::str("the LoRA target \"", *unmatched.begin(), "\" names no layer. The linear layers' paths ",
                              "end in: ", c10::Join(", ", choices), "."));
  }
  return targets;
}

} // namespace

StoredTensor merged(const StoredTensor& weight, const LoraLayer& layer) {
  return computed(weight.shape, weight.origin, [weight, layer] {
    const at::Tensor change = at::mm(layer.up.read().flatten(1), layer.down.read().flatten(1)).view(weight.shape);
    return at::add(weight.read().to(at::kFloat), change, layer.alpha / static_cast<double>(layer.down.shape[0]));
  });
}

Lora::Lora(const Model& base, const LoraOptions& options)
    : module_(std::make_shared<torch::nn::Module>()), options_(options) {
  for (const auto& [path, layer] : find_targets(base.module(), options.targets)) {
    layer->adapter = [adapter = add<Adapter>(*module_, path, *layer, options)](const LinearLayer& self, const auto& x) {
      return adapter->forward(self, x);
    };
    paths_.push_back(path);
  }
}

Weights Lora::initial_weights(const Weights& base, std::uint64_t seed, const std::vector<LoraLayer>& earlier) const {
  const std::string origin = "the LoRA's initial weights";
  const auto parameters = module_->named_parameters();
  const double deviation = 1 / static_cast<double>(options_.rank);
  Weights weights;
  for (const std::string& path : paths_) {
    const std::vector<std::int64_t> down = parameters[path + kDown].sizes().vec();
    const std::vector<std::int64_t> up = parameters[path + kUp].sizes().vec();
    weights.set(path + kDown, computed(down, origin, [down, deviation, seed, path] {
                  return at::empty(down, at::kFloat).normal_(0, deviation, generator_for(seed, path));
                }));
    weights.set(path + kUp, stored_zeros(up, origin));
    if (options_.use_dora) {
      weights.set(path + "." + kMagnitude, computed({up[0]}, origin, [weight = base.at(path + ".weight")] {
                    return row_lengths(weight.read().to(at::kFloat));
                  }));
    }
  }
  for (const LoraLayer& layer : earlier) {
    // Further ranks keep their fresh start, which changes nothing yet.
    const std::int64_t rank = layer.down.shape[0];
    const double scale =
        layer.alpha / static_cast<double>(rank) / (options_.alpha / static_cast<double>(options_.rank));
    const auto overlay = [&](const std::string& name, const StoredTensor& values, int dimension, double factor) {
      weights.set(name, computed(weights.at(name).shape, origin, [=, fresh = weights.at(name)] {
                    const at::Tensor all = fresh.read();
                    all.narrow(dimension, 0, rank).copy_(values.read().mul(factor));
                    return all;
                  }));
    };
    overlay(layer.path + kDown, layer.down, 0, 1);
    overlay(layer.path + kUp, layer.up, 1, scale);
    if (options_.use_dora) {
      const StoredTensor changed = merged(base.at(layer.path + ".weight"), layer);
      weights.set(layer.path + "." + kMagnitude,
                  layer.magnitude.value_or(
                      computed({changed.shape[0]}, origin, [changed] { return row_lengths(changed.read()); })));
    }
  }
  return weights;
}

std::vector<LoraLayer> Lora::layers(const Weights& weights) const {
  std::vector<LoraLayer> layers;
  for (const std::string& path : paths_) {
    layers.push_back(
        {.path = path, .down = weights.at(path + kDown), .up = weights.at(path + kUp), .alpha = options_.alpha});
    if (options_.use_dora) {
      layers.back().magnitude = weights.at(path + "." + kMagnitude);
    }
  }
  return layers;
}

} // namespace dt::diffusion
