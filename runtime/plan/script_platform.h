#pragma once

#include <memory>

#include "runtime/setup.h"

namespace dt::runtime {

/// The platform of a script's dry run. Its ranks are real, and its device is the simulated CUDA GPU. The contents of
/// homes and files are left alone, and memory past a budget is counted and not refused.
[[nodiscard]] std::unique_ptr<Platform> script_platform();

} // namespace dt::runtime
