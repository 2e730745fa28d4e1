#pragma once

#include <vector>

#include "runtime/optim/trained_bucket.h"

namespace dt::runtime {

/// A bucket that steps, and how.
struct BucketUpdate {
  TrainedBucket* trained = nullptr;
  Update update;
};

/// Collective. Runs a rule's passes over these buckets, and returns the totals of all ranks. See Note [Passes].
[[nodiscard]] std::vector<double> run_passes(const RankContext& rank, const Passes& passes,
                                             const std::vector<BucketUpdate>& stepping);

} // namespace dt::runtime
