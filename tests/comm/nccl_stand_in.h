#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "comm/nccl/platform.h"

/// A stand-in for libnccl that serves the simulated device. A program that links dt_nccl_stand_in gets its functions in
/// place of the real ones. It moves data over MPI, and fails wherever NCCL's documentation allows NCCL to fail or hang.
namespace dt::nccl_stand_in {

enum class Fault : std::uint8_t {
  None,
  /// Ranks 0 and 1 are on one GPU.
  SharedCard,
  /// Kernels never end, unless NCCL_P2P_DISABLE was 1 at the process's first NCCL call.
  PeerAccessHangs,
  /// Kernels deliver a wrong byte to rank 1, whatever the environment.
  Corrupts,
  /// Start-up stays in progress for ever.
  StartHangs,
};

struct Options {
  Fault fault = Fault::None;
  /// See probe_command(). Without one, connect() does not probe, which saves seconds.
  std::vector<std::string> probe_command;
  comm::nccl::Timeouts timeouts;
};

/// Collective. From now on comm::connect(world, simulated device) gives the NCCL back end, as in a process that has not
/// used NCCL yet. Returns false, and does nothing, in a build without NCCL's header.
[[nodiscard]] bool install(const Options& options = {});

/// The probe, on the stand-in. Its processes have no MPI, so they pass their data through files in `folder`.
[[nodiscard]] std::vector<std::string> probe_command(Fault fault, const std::filesystem::path& folder);

/// Gives this rank's communicators an asynchronous error, as a lost connection does.
void lose_connection();
/// This rank's kernels stop finishing, until their communicator is aborted.
void stall_device();

/// On this rank, since install().
struct Counts {
  std::int64_t launches = 0;
  std::int64_t reduce_scatters = 0;
  int live = 0;
  int destroyed = 0;
  int aborted = 0;
};
[[nodiscard]] Counts counts();

} // namespace dt::nccl_stand_in
