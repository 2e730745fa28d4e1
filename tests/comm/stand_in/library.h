#pragma once

#include <memory>

#include "tests/comm/nccl_stand_in.h"
#include "tests/comm/stand_in/wire.h"

namespace dt::nccl_stand_in {

/// Makes the library as new, and returns the platform that goes with it. `rank` picks this process's GPU.
[[nodiscard]] std::shared_ptr<const comm::nccl::Platform> load(Wire& wire, int rank, const Options& options);

} // namespace dt::nccl_stand_in
