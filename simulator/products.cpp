#include "simulator/products.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

namespace dt::sim {
namespace {

constexpr std::int64_t kLeastMultiplications = std::int64_t{1} << 31;
/// The right factor is widened this many elements at a time, so that the host's peak stays the planned one.
constexpr std::int64_t kPanelElements = std::int64_t{1} << 22;

bool processor_multiplies_bf16() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16") != 0;
#else
  return false;
#endif
}

} // namespace

bool multiply_widened(torch::jit::Stack& stack) {
  const bool adds = stack.size() > 2;
  const at::Tensor left = stack[adds ? 1 : 0].toTensor();
  const at::Tensor right = stack[adds ? 2 : 1].toTensor();
  const auto is_bf16 = [](const c10::IValue& value) {
    return !value.isTensor() || value.toTensor().scalar_type() == at::kBFloat16;
  };
  if (!std::ranges::all_of(stack, is_bf16) || left.dim() != 2 || right.dim() != 2 ||
      left.numel() * right.size(1) < kLeastMultiplications || processor_multiplies_bf16()) {
    return false;
  }
  const at::Tensor result = at::empty({left.size(0), right.size(1)}, left.options());
  const at::Tensor wide = left.to(at::kFloat);
  const std::int64_t width = std::max<std::int64_t>(kPanelElements / right.size(0), 1);
  for (std::int64_t first = 0; first < right.size(1); first += width) {
    const auto panel = [&](const at::Tensor& matrix) { return matrix.slice(1, first, first + width); };
    const at::Tensor factor = panel(right).to(at::kFloat);
    panel(result).copy_(adds ? at::addmm(panel(stack[0].toTensor().expand(result.sizes())).to(at::kFloat), wide, factor,
                                         stack[3].toScalar(), stack[4].toScalar())
                             : at::mm(wide, factor));
  }
  stack = {result};
  return true;
}

} // namespace dt::sim
