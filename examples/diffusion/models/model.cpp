#include "examples/diffusion/models/model.h"

#include <torch/nn/module.h>

#include <utility>
#include <vector>

namespace dt::diffusion {

Model::Model(std::shared_ptr<torch::nn::Module> module, Format format)
    : module_(std::move(module)), format_(std::make_shared<const Format>(std::move(format))) {}

std::vector<ParameterShape> Model::parameter_shapes() const {
  std::vector<ParameterShape> parameters;
  for (const auto& parameter : module_->named_parameters()) {
    parameters.push_back({parameter.key(), parameter.value().sizes().vec()});
  }
  return parameters;
}

Weights Model::open_weights(const std::filesystem::path& folder, const std::string& variant) const {
  return open_folder(*format_, parameter_shapes(), folder, variant);
}

Weights Model::own_weights() const {
  Weights weights;
  for (const auto& parameter : module_->named_parameters()) {
    weights.set(parameter.key(), StoredTensor::of(parameter.value().detach()));
  }
  return weights;
}

void Model::save(const std::filesystem::path& folder, const Weights& weights, const std::string& variant,
                 const SaveOptions& options) const {
  for (const auto& parameter : module_->named_parameters()) {
    TORCH_CHECK(weights.contains(parameter.key()), "the weights to save in ", folder.string(), " lack \"",
                parameter.key(), "\": they are another model's");
  }
  save_folder(*format_, weights, folder, variant, options);
}

std::vector<at::Tensor> parameters_of(const torch::nn::Module& module) {
  return module.parameters();
}

} // namespace dt::diffusion
