#pragma once

#include "simulator/profile.h"

#include <ATen/core/ivalue.h>

#include <string_view>

namespace dt::sim {

/// Counts an operator's floating-point operations from its arguments and its first result.
using FlopRule = double (*)(c10::ArrayRef<c10::IValue> arguments, const at::Tensor& result);

/// Returns null for an operator that only its memory traffic bounds.
[[nodiscard]] FlopRule flop_rule(std::string_view name);

[[nodiscard]] double flops_per_second(const Profile& profile, c10::ScalarType type);

} // namespace dt::sim
