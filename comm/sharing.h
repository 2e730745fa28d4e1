#pragma once

#include <cstdint>
#include <optional>

#include "comm/world.h"
#include "offload/shared_file.h"

namespace dt::comm {

/// Collective. One file of zeros for each machine, which all of its ranks hold; or nothing, on all ranks of a machine
/// where some cannot open it.
[[nodiscard]] std::optional<offload::SharedFile> share_on_machine(World& world, std::int64_t bytes);

} // namespace dt::comm
