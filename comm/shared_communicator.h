#pragma once

#include <cstddef>
#include <memory>

#include "comm/communicator.h"

namespace dt::comm {

/// Collective, among two ranks or more. Makes the back end for CPU tensors on one machine; see Ring. Returns null, on
/// all ranks, if they span machines or cannot share memory.
[[nodiscard]] std::unique_ptr<Communicator> connect_shared(World& world, std::size_t slot_bytes = 256 << 10);

} // namespace dt::comm
