#pragma once

#include <torch/library.h>

namespace dt::sim {

/// Gives the device CUDA's autocast rules. `aten` registers for the key AutocastPrivateUse1.
void register_autocast(torch::Library& aten);

} // namespace dt::sim
