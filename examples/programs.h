#pragma once

#include <vector>

#include "base/program.h"

namespace dt::examples {

[[nodiscard]] Program train_controlnet_program();
[[nodiscard]] Program train_dreambooth_program();

[[nodiscard]] inline std::vector<Program> built_in_programs() {
  return {train_controlnet_program(), train_dreambooth_program()};
}

} // namespace dt::examples
