#include "offload/fused_update.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "offload/element.h"
#include "offload/kernels/fused_8bit.h"

#ifdef DT_HAS_NVCC
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#endif

namespace dt::offload {
namespace {

using JobRunner = void (*)(const fused::Job& job);

/// A kernel trusts its pointers, and on a GPU a wrong one would spoil other memory unseen.
void* checked_data(const at::Tensor& tensor, const char* name, std::initializer_list<at::ScalarType> types,
                   const at::Tensor& weights, std::int64_t weights_per_entry = 1) {
  TORCH_CHECK(std::ranges::count(types, tensor.scalar_type()) > 0 && tensor.device() == weights.device() &&
                  tensor.is_contiguous() && tensor.numel() * weights_per_entry == weights.numel(),
              "dt::adamw_8bit_ cannot take ", name, " of type ", tensor.scalar_type(), ", shape ", tensor.sizes(),
              " and strides ", tensor.strides(), " on ", tensor.device(), " for ", weights.numel(), " weights on ",
              weights.device());
  void* data = tensor.data_ptr();
  TORCH_CHECK(weights_per_entry > 1 || reinterpret_cast<std::uintptr_t>(data) % fused::kAlignment == 0,
              "dt::adamw_8bit_ needs ", name, " to start at a multiple of ", fused::kAlignment, " bytes");
  return data;
}

template <JobRunner Run>
void adamw_8bit(const at::Tensor& weights, const std::optional<at::Tensor>& rounded, const at::Tensor& gradient,
                const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq, const at::Tensor& exp_avg_scale,
                const at::Tensor& exp_avg_sq_scale, const at::Tensor& block_indices, std::int64_t step,
                double gradient_factor, double lr, double beta1, double beta2, double eps, double weight_decay) {
  const auto floats = [&](const at::Tensor& tensor, const char* name, std::initializer_list<at::ScalarType> types) {
    return fused::Array{checked_data(tensor, name, types, weights), element_of(tensor.scalar_type())};
  };
  const auto of_blocks = [&](const at::Tensor& tensor, const char* name, at::ScalarType type) {
    return checked_data(tensor, name, {type}, weights, codes::kBlock);
  };
  const fused::Job job{
      .blocks = weights.numel() / codes::kBlock,
      .weights = floats(weights, "weights", {at::kFloat, rounded ? at::kFloat : at::kBFloat16}),
      .rounded = rounded ? floats(*rounded, "rounded", {at::kBFloat16, at::kHalf}) : fused::Array(),
      .gradient = floats(gradient, "gradient", {at::kFloat, at::kBFloat16, at::kHalf}),
      .exp_avg = static_cast<std::int8_t*>(checked_data(exp_avg, "exp_avg", {at::kChar}, weights)),
      .exp_avg_sq = static_cast<std::uint8_t*>(checked_data(exp_avg_sq, "exp_avg_sq", {at::kByte}, weights)),
      .exp_avg_scale = static_cast<float*>(of_blocks(exp_avg_scale, "exp_avg_scale", at::kFloat)),
      .exp_avg_sq_scale = static_cast<float*>(of_blocks(exp_avg_sq_scale, "exp_avg_sq_scale", at::kFloat)),
      .block_indices = static_cast<const std::int32_t*>(of_blocks(block_indices, "block_indices", at::kInt)),
      .factors = AdamWFactors::of({.gradient_factor = gradient_factor,
                                   .lr = lr,
                                   .beta1 = beta1,
                                   .beta2 = beta2,
                                   .eps = eps,
                                   .weight_decay = weight_decay,
                                   .step = step}),
      .mean_noise = {codes::Rounded::Mean, step},
      .square_noise = {codes::Rounded::Square, step},
      .weight_noise = {codes::Rounded::Weight, step}};
  if (job.blocks > 0) { // CUDA refuses an empty grid.
    const c10::DeviceGuard on_device(weights.device());
    Run(job);
  }
}

/// Tensors with shapes alone have nothing to update.
void drop_arguments(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  torch::jit::drop(*stack, op.schema().arguments().size());
}

#ifdef DT_HAS_NVCC
void run_on_gpu(const fused::Job& job) {
  fused::launch(job, c10::cuda::getCurrentCUDAStream().stream());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}
#endif

// It is registered as the program loads, since the simulated CUDA GPU hooks the operators that exist when it starts.
TORCH_LIBRARY(dt, library) {
  library.def(
      "adamw_8bit_(Tensor(a!) weights, Tensor(b!)? rounded, Tensor gradient, Tensor(c!) exp_avg, "
      "Tensor(d!) exp_avg_sq, Tensor(e!) exp_avg_scale, Tensor(f!) exp_avg_sq_scale, Tensor block_indices, int step, "
      "float gradient_factor, float lr, float beta1, float beta2, float eps, float weight_decay) -> ()");
  library.impl("adamw_8bit_", c10::DispatchKey::CPU, &adamw_8bit<fused::run_on_host>);
  library.impl("adamw_8bit_", c10::DispatchKey::Meta, torch::CppFunction::makeFromBoxedFunction<&drop_arguments>());
#ifdef DT_HAS_NVCC
  library.impl("adamw_8bit_", c10::DispatchKey::CUDA, &adamw_8bit<run_on_gpu>);
#endif
}

} // namespace

bool has_fused_gpu_kernel() {
#ifdef DT_HAS_NVCC
  return true;
#else
  return false;
#endif
}

void fused_adamw_8bit(const CodedTensors& tensors, const AdamWRun& run) {
  static const c10::OperatorHandle kOperator = c10::Dispatcher::singleton().findSchemaOrThrow("dt::adamw_8bit_", "");
  torch::jit::Stack stack;
  torch::jit::push(stack, tensors.weights, tensors.rounded.defined() ? c10::IValue(tensors.rounded) : c10::IValue(),
                   tensors.gradient, tensors.exp_avg, tensors.exp_avg_sq, tensors.exp_avg_scale,
                   tensors.exp_avg_sq_scale, tensors.block_indices, run.step, run.gradient_factor, run.lr, run.beta1,
                   run.beta2, run.eps, run.weight_decay);
  kOperator.callBoxed(stack);
}

} // namespace dt::offload
