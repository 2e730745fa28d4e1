#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace torch::nn {
class Module;
} // namespace torch::nn

// The one place that includes torch::nn, which takes longer to compile than the rest of the runtime's files.
namespace dt::runtime {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

/// These two list the tensors in order of registration. A tied tensor appears once for each of its names.
[[nodiscard]] std::vector<NamedTensor> parameters_of(const torch::nn::Module& module);
[[nodiscard]] std::vector<NamedTensor> buffers_of(const torch::nn::Module& module);

} // namespace dt::runtime
