#pragma once

#include <cstdint>
#include <optional>

#include "base/shared_file.h"
#include "comm/world.h"

namespace dt::comm {

/// Collective. Returns one file of zeros for each machine, which all of its ranks hold; or nothing, on all ranks of a
/// machine where some cannot open it.
[[nodiscard]] std::optional<SharedFile> share_on_machine(World& world, std::int64_t bytes);

} // namespace dt::comm
