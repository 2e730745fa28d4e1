#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "dt/config.h"

namespace dt::runtime {

/// Where a kind of weights lives. Stages and offload choices differ in nothing else.
struct Homes {
  /// Each rank keeps its slice instead of the whole.
  bool sliced = false;
  /// Trained weights that are neither here nor on the device are on the disk. See also Bucket::unrounded.
  bool on_host = false;
  bool on_device = false;
  /// The whole bucket keeps its place on the device instead of being paged.
  bool permanent = false;
};

struct Policy {
  Homes frozen;
  /// Optimizer state and gradients have the same share as these.
  Homes trained;
  bool update_on_host = false;
  /// Each rank adds up its own whole gradient over the micro-batches, and ranks meet only after the last.
  bool accumulate_locally = false;
  std::int64_t bucket_size = 0;

  /// The most bytes of offloaded frozen weights that a machine keeps in memory, where their files could be their home.
  /// Without it, the host budget decides.
  std::optional<std::int64_t> frozen_host_memory;
  /// Whether anything that is trained may be under `nvme_path`.
  bool uses_disk = false;
  /// If so, the most bytes of optimizer state that a machine keeps in memory.
  std::int64_t state_host_memory = 0;
  std::string nvme_path;
};

/// Fills in the placement that was left to dt, with the choices that need the least device memory.
[[nodiscard]] Config resolve_placement(Config config);

/// Throws InputError.
[[nodiscard]] Policy policy_for(const Config& resolved, int ranks);

} // namespace dt::runtime
