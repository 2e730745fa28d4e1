#pragma once

#include "base/program.h"

namespace dt::examples {

[[nodiscard]] Program train_dreambooth_program();

} // namespace dt::examples
