#include "simulator/cost.h"

#include <ATen/core/Tensor.h>

#include <unordered_map>

namespace dt::sim {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;

double elements(const at::Tensor& tensor) {
  return static_cast<double>(tensor.numel());
}

template <int Left>
double product(Arguments arguments, const at::Tensor& /*result*/) {
  const at::Tensor& right = arguments[Left + 1].toTensor();
  return 2 * elements(arguments[Left].toTensor()) * static_cast<double>(right.dim() > 1 ? right.size(-1) : 1);
}

/// Each element on the side with weight.size(0) channels meets one whole filter.
double filtering(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& output, bool transposed) {
  return 2 * elements(transposed ? input : output) * elements(weight) / static_cast<double>(weight.size(0));
}

double convolution_flops(Arguments arguments, const at::Tensor& result) {
  return filtering(arguments[0].toTensor(), arguments[1].toTensor(), result, arguments[6].toBool());
}

double convolution_backward_flops(Arguments arguments, const at::Tensor& /*result*/) {
  const auto wanted = arguments[10].toBoolList();
  const int passes = static_cast<int>(wanted.get(0)) + static_cast<int>(wanted.get(1));
  return passes *
         filtering(arguments[1].toTensor(), arguments[2].toTensor(), arguments[0].toTensor(), arguments[7].toBool());
}

/// Forward takes two products of the score matrix's size. Backward takes five, since it computes the scores again.
template <int Query, int Products>
double attention_flops(Arguments arguments, const at::Tensor& /*result*/) {
  return 2 * Products * elements(arguments[Query].toTensor()) *
         static_cast<double>(arguments[Query + 1].toTensor().size(-2));
}

} // namespace

FlopRule flop_rule(std::string_view name) {
  static const std::unordered_map<std::string_view, FlopRule> rules{
      {"aten::mm", product<0>},
      {"aten::bmm", product<0>},
      {"aten::addmm", product<1>},
      {"aten::addmm_", product<1>},
      {"aten::addmv", product<1>},
      {"aten::addmv_", product<1>},
      {"aten::addbmm", product<1>},
      {"aten::baddbmm", product<1>},
      {"aten::baddbmm_", product<1>},
      {"aten::convolution", convolution_flops},
      {"aten::convolution_backward", convolution_backward_flops},
      {"aten::_scaled_dot_product_cudnn_attention", attention_flops<0, 2>},
      {"aten::_scaled_dot_product_cudnn_attention_backward", attention_flops<1, 5>},
      {"aten::_scaled_dot_product_efficient_attention", attention_flops<0, 2>},
      {"aten::_scaled_dot_product_efficient_attention_backward", attention_flops<1, 5>},
      {"aten::_scaled_dot_product_flash_attention", attention_flops<0, 2>},
      {"aten::_scaled_dot_product_flash_attention_backward", attention_flops<1, 5>},
      {"aten::_scaled_dot_product_flash_attention_for_cpu", attention_flops<0, 2>},
      {"aten::_scaled_dot_product_flash_attention_for_cpu_backward", attention_flops<1, 5>},
  };
  const auto rule = rules.find(name);
  return rule == rules.end() ? nullptr : rule->second;
}

double flops_per_second(const Profile& profile, c10::ScalarType type) {
  const bool tensor_cores = type == c10::kHalf || (type == c10::kBFloat16 && profile.compute_capability >= 80);
  return tensor_cores ? profile.half_flops : profile.float_flops;
}

} // namespace dt::sim
