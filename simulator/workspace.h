#pragma once

#include "simulator/profile.h"

#include <ATen/core/ivalue.h>

#include <cstdint>
#include <string_view>

namespace dt::sim {

/// Counts the bytes that an operator's CUDA kernel holds beside its results, from its arguments and those results.
using WorkspaceRule = std::int64_t (*)(c10::ArrayRef<c10::IValue> arguments, c10::ArrayRef<c10::IValue> results,
                                       const Profile& profile);

/// Returns null for an operator that needs none worth counting. cuDNN's own workspaces are left out, since dt bounds
/// them.
[[nodiscard]] WorkspaceRule workspace_rule(std::string_view name);

} // namespace dt::sim
