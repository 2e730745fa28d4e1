#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "partition/rank_context.h"
#include "partition/reduction.h"

namespace dt::partition {

/// Averages a bucket's gradients over the ranks, and sends each rank's shard of the result to its GradientSink.
class Reducer {
 public:
  Reducer(const RankContext& rank, int accumulation_steps)
      : rank_(rank), accumulation_steps_(accumulation_steps), reduction_(reduction_for(rank)) {}

  /// Makes room for this bucket too. Nothing may be in flight.
  void reserve(const GradientBucket& gradients) { reduction_->reserve(gradients, buffers_); }

  /// Joint. `gradients` carry `loss_scale`, and a parameter without one counts as zeros. It may wait for an earlier
  /// reduction, which every rank is sure to reach first.
  void submit(GradientBucket& target, std::vector<Gradient> gradients, double loss_scale);
  /// Joint. Sends the local sum, if there is one, although its window is not full.
  void flush(GradientBucket& target);
  /// Returns once all that was submitted has been issued.
  void drain();

 private:
  void reclaim(SendBuffer& buffer) const;
  void send(GradientBucket& target, SendBuffer& buffer, double scale);

  RankContext rank_;
  int accumulation_steps_;
  std::unique_ptr<Reduction> reduction_;
  /// One buffer is filled while the other travels.
  std::array<SendBuffer, 2> buffers_;
  std::uint64_t submitted_ = 0;
  Sequencer::Ticket last_;
};

} // namespace dt::partition
