#pragma once

#include <torch/library.h>

namespace dt::sim {

/// Where a composite operator would choose a kernel that only CUDA has, makes it choose as it does on the CPU.
/// Call it for the libraries of CUDA and of AutogradCUDA.
void compose_as_on_cpu(torch::Library& aten);

} // namespace dt::sim
