#pragma once

#include <memory>
#include <string>

#include "comm/communicator.h"

namespace dt::comm {

struct NcclAttempt {
  /// It is null on every rank, or on none.
  std::unique_ptr<Communicator> communicator;
  /// Why there is none, to follow the word "since".
  std::string reason;
};

/// Collective. Makes the NCCL back end, if it works among these ranks. `device` has an index, and one type on all of
/// them.
[[nodiscard]] NcclAttempt connect_nccl(World& world, at::Device device);

} // namespace dt::comm
