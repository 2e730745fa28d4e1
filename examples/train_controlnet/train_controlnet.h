#pragma once

#include "base/program.h"

namespace dt::examples {

[[nodiscard]] Program train_controlnet_program();

} // namespace dt::examples
