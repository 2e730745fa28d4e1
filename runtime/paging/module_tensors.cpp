#include "runtime/paging/module_tensors.h"

#include <torch/nn/module.h>

namespace dt::runtime {
namespace {

std::vector<NamedTensor> listed(const torch::OrderedDict<std::string, at::Tensor>& tensors) {
  std::vector<NamedTensor> result;
  result.reserve(tensors.size());
  for (const auto& item : tensors) {
    result.push_back({item.key(), item.value()});
  }
  return result;
}

} // namespace

std::vector<NamedTensor> parameters_of(const torch::nn::Module& module) {
  return listed(module.named_parameters());
}

std::vector<NamedTensor> buffers_of(const torch::nn::Module& module) {
  return listed(module.named_buffers());
}

} // namespace dt::runtime
