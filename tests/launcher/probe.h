#pragma once

#include <vector>

#include "base/program.h"

namespace dt::launcher {

/// One built-in program, "probe", which prints a line of JSON about what it was given and where it runs.
[[nodiscard]] std::vector<dt::Program> probe_programs();

} // namespace dt::launcher
