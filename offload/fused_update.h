#pragma once

#include <ATen/core/Tensor.h>

#include "offload/kernels/host_kernels.h"

namespace dt::offload {

/// The arrays of a fused::Job, as flat tensors on one device. `rounded` may be undefined.
struct CodedTensors {
  at::Tensor weights;
  at::Tensor rounded;
  at::Tensor gradient;
  at::Tensor exp_avg;
  at::Tensor exp_avg_sq;
  at::Tensor exp_avg_scale;
  at::Tensor exp_avg_sq_scale;
  at::Tensor block_indices;
};

/// Whether nvcc was there to compile the GPU's kernel for fused_adamw_8bit().
[[nodiscard]] bool has_fused_gpu_kernel();

/// Takes one step with the settings of `run`, whose pointers it does not read. It is one operator of LibTorch's
/// dispatcher, so the simulated GPUs compute it, check it for races and model its time as they do any other.
void fused_adamw_8bit(const CodedTensors& tensors, const AdamWRun& run);

} // namespace dt::offload
