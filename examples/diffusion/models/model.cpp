#include "examples/diffusion/models/model.h"

#include "examples/diffusion/models/layers.h"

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

void Model::set_recompute(bool recompute) const {
  dynamic_cast<RecomputingModule&>(*module_).recompute = recompute;
}

void Model::save(const std::filesystem::path& folder, const Weights& weights, const std::string& variant) const {
  TORCH_CHECK(!format_->config.empty(), "this model cannot write a config.json of its own");
  save_folder(*format_, weights, folder, variant);
}

std::vector<at::Tensor> parameters_of(const torch::nn::Module& module) {
  return module.parameters();
}

} // namespace dt::diffusion
