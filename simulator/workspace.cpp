#include "simulator/workspace.h"

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>

#include <unordered_map>

namespace dt::sim {
namespace {

using Values = c10::ArrayRef<c10::IValue>;

/// Before Ampere cuDNN has no bf16. LibTorch then unfolds one sample at a time into a column for each position.
std::int64_t unfolded_bytes(const at::Tensor& weight, const at::Tensor& positions, const Profile& profile) {
  if (weight.scalar_type() != at::kBFloat16 || profile.compute_capability >= 80 || positions.numel() == 0) {
    return 0;
  }
  const std::int64_t columns = positions.numel() / positions.size(0) / positions.size(1);
  return weight.numel() / weight.size(0) * columns * weight.element_size();
}

std::int64_t convolution_workspace(Values arguments, Values results, const Profile& profile) {
  const bool transposed = arguments[6].toBool();
  return unfolded_bytes(arguments[1].toTensor(), (transposed ? arguments[0] : results[0]).toTensor(), profile);
}

std::int64_t convolution_backward_workspace(Values arguments, Values /*results*/, const Profile& profile) {
  const bool transposed = arguments[7].toBool();
  return unfolded_bytes(arguments[2].toTensor(), arguments[transposed ? 1 : 0].toTensor(), profile);
}

/// The query's gradient is summed in fp32. To be deterministic, flash attention keeps one such sum for each block that
/// works on a head at the same time.
std::int64_t attention_backward_workspace(Values arguments, Values /*results*/, const Profile& profile) {
  const at::Tensor& query = arguments[1].toTensor();
  const std::int64_t heads = query.size(0) * query.size(1);
  const bool flash = profile.compute_capability >= 80 && query.element_size() == 2;
  const std::int64_t sums =
      flash && at::globalContext().deterministicAlgorithms() ? (profile.multiprocessors + heads - 1) / heads : 1;
  return sums * query.numel() * std::int64_t{sizeof(float)};
}

} // namespace

WorkspaceRule workspace_rule(std::string_view name) {
  static const std::unordered_map<std::string_view, WorkspaceRule> rules{
      {"aten::convolution", convolution_workspace},
      {"aten::convolution_backward", convolution_backward_workspace},
      {"aten::_scaled_dot_product_flash_attention_for_cpu_backward", attention_backward_workspace},
  };
  const auto rule = rules.find(name);
  return rule == rules.end() ? nullptr : rule->second;
}

} // namespace dt::sim
