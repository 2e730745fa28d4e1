#pragma once

#include "dt/optimizer.h"
#include "examples/support/flags.h"

namespace dt::examples {

/// Reads the choice of optimizer and its settings, from the flags that describe_training_flags declares.
[[nodiscard]] OptimizerOptions read_optimizer(Flags& flags);

} // namespace dt::examples
