#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "comm/nccl/platform.h"
#include "comm/world.h"

// Note [Why a child process]
// Where GPUs claim a peer access that does not work, NCCL's first kernel never ends. NCCL_P2P_DISABLE=1 avoids that,
// but NCCL reads it once in the life of a process. So each rank tries NCCL in a child, which can be killed, before it
// touches NCCL itself.

namespace dt::comm::nccl {

struct ProbeResult {
  enum class Kind : std::uint8_t {
    Works,
    Fails,
    /// A child could not reach NCCL at all, as on a GPU that admits only one process.
    Unknown,
  };
  Kind kind = Kind::Unknown;
  std::string reason; // It is empty if NCCL works.
};

/// Collective, with the same result on every rank. Runs NCCL's self-test among one child of each rank.
[[nodiscard]] ProbeResult probe(World& world, const Platform& platform, c10::Device device, bool without_peer_access);

/// This is the child's main function. `arguments` are those that probe() adds to the platform's command.
[[noreturn]] void probe_main(const std::shared_ptr<const Platform>& platform, std::span<char* const> arguments);

} // namespace dt::comm::nccl
