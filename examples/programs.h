#pragma once

#include <vector>

#include "base/program.h"

namespace dt::examples {

[[nodiscard]] std::vector<Program> built_in_programs();

} // namespace dt::examples
