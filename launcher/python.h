#pragma once

#include <string>
#include <vector>

namespace dt::launcher {

/// Returns the words that start dt_runtime, to be followed by a script, or by -m and a module. Puts the dt_runtime that
/// came with this launcher on PYTHONPATH. Throws InputError if no Python will do.
[[nodiscard]] std::vector<std::string> prepare_python();

} // namespace dt::launcher
