#pragma once

#include <vector>

#include "examples/images/image.h"

namespace dt::examples {

/// Lays out groups of equally many, equally large images, each group side by side. Small images are enlarged.
[[nodiscard]] Image contact_sheet(const std::vector<std::vector<Image>>& groups);

} // namespace dt::examples
