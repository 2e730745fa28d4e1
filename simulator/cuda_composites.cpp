#include "simulator/cuda_composites.h"

#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_rms_norm_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_log_softmax.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_softmax.h>
#include <ATen/ops/zeros_like.h>

#include <limits>

namespace dt::sim {
namespace {

at::Tensor attend_as_on_cpu(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const std::optional<at::Tensor>& given, double dropout, bool causal,
                            std::optional<double> scale, bool grouped) {
  std::optional<at::Tensor> mask = given && given->defined() ? given : std::nullopt;
  const std::int64_t choice =
      at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout, causal, scale, grouped);
  if (mask && mask->scalar_type() == at::kBool) {
    mask = at::zeros_like(*mask, query.scalar_type())
               .masked_fill_(mask->logical_not(), -std::numeric_limits<double>::infinity());
  }
  if (choice == static_cast<std::int64_t>(at::SDPBackend::flash_attention)) {
    return std::get<0>(
        at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout, causal, mask, scale));
  }
  return std::get<0>(
      at::_scaled_dot_product_attention_math(query, key, value, mask, dropout, causal, std::nullopt, scale, grouped));
}

/// CUDA would widen fp16 within its kernel, which the CPU's cannot do.
template <at::Tensor (*Kernel)(const at::Tensor&, std::int64_t, bool)>
at::Tensor widen_first(const at::Tensor& input, std::int64_t dim, std::optional<at::ScalarType> type) {
  return Kernel(input.to(type.value_or(input.scalar_type())), dim, false);
}

} // namespace

void compose_as_on_cpu(torch::Library& aten) {
  aten.impl("scaled_dot_product_attention", TORCH_FN(attend_as_on_cpu));
  aten.impl("softmax.int", TORCH_FN(widen_first<at::_softmax>));
  aten.impl("log_softmax.int", TORCH_FN(widen_first<at::_log_softmax>));
  aten.impl("_fused_rms_norm", TORCH_FN(at::compositeimplicitautograd::_fused_rms_norm));
}

} // namespace dt::sim
