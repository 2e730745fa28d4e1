#pragma once

#include <span>

#include "base/program.h"

namespace dt::launcher {

/// All of dt_launch, for the given built-in programs. Returns the exit status, unless another program takes over the
/// process.
[[nodiscard]] int launch(int argc, char** argv, std::span<const Program> programs);

} // namespace dt::launcher
