#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "dt/config.h"
#include "partition/bucket.h"
#include "partition/rank_context.h"

// Where everything lives is decided here, and nowhere else. ZeRO stages and offload choices differ only in this.
namespace dt::partition {

/// Where one kind of weights lives. The fields after the first mean what those of offload::HomeRequest do.
struct WeightPlacement {
  bool sharded = false;
  offload::Tier tier = offload::Tier::Device;
  bool resident = false;
  bool mirrored = false;
};

struct Placement {
  WeightPlacement frozen;
  /// Optimizer state and gradients have the same shard as these.
  WeightPlacement trained;
  bool update_on_host = false;
  /// Each rank adds up its own whole gradient over the micro-batches, and ranks meet only after the last.
  bool accumulate_locally = false;
  std::int64_t bucket_size = 0;
  /// These three mean what the Config's do, but that the queue is one rank's.
  double device_update_share = 0;
  std::int64_t gradient_queue = 0;
  bool update_in_backward = false;

  /// The most bytes of offloaded frozen weights that a machine keeps in memory, where their files could be their home.
  /// Without it, the host budget decides.
  std::optional<std::int64_t> frozen_host_memory;
  /// Whether anything that is trained may be under `nvme_path`.
  bool uses_disk = false;
  /// The most bytes of optimizer state that a machine keeps in memory in that case.
  std::int64_t state_host_memory = 0;
  std::string nvme_path;
};

/// The bucket size for a run on a GPU that no plan has sized. A plan rehearses with the largest.
[[nodiscard]] std::int64_t bucket_size_for(std::int64_t device_budget);

/// Fills in the placement that was left to dt, with the choices that need the least device memory.
[[nodiscard]] Config resolve_placement(Config config);

/// Throws InputError.
[[nodiscard]] Placement placement_for(const Config& resolved, int ranks, int local_ranks = 1);

/// A bucket that has no home yet.
struct Applicant {
  Bucket& bucket;
  /// Where its parameters' values come from. It is empty unless files can be the home of all.
  std::vector<StoredTensor> sources;
  /// Its optimizer keeps fp32 masters beside the weights.
  bool has_masters = false;
};

/// Collective, unless the buckets are one rank's alone. Gives a model's buckets their homes, and returns the bytes of
/// this machine's memory that its frozen weights take. `frozen_before` is that figure's sum over the other models.
///
/// Trained weights on Tier::Disk are left out. They lie in the file of their optimizer's state, which brings their
/// home.
std::int64_t give_homes(const RankContext& rank, const Placement& placement, std::span<const Applicant> applicants,
                        std::int64_t frozen_before);

/// Which of a model's buckets, given by their sizes, stay in `room` bytes of host memory. Those that do not are spread
/// evenly among them, so that the disk works while the others are computed with. Those of size 0 stay.
[[nodiscard]] std::vector<bool> keep_evenly(std::span<const std::int64_t> sizes, std::int64_t room);

} // namespace dt::partition
