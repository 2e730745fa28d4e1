#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "runtime/optim/trained_bucket.h"
#include "runtime/rank_context.h"

namespace dt::runtime {

/// One rank's gradient for one parameter of a bucket.
struct Gradient {
  std::size_t parameter = 0;
  at::Tensor values;
};

/// Averages a bucket's gradients over the ranks, and sends each rank's share to its optimizer state.
class Reducer {
 public:
  Reducer(const RankContext& rank, int accumulation_steps) : rank_(rank), accumulation_steps_(accumulation_steps) {}

  /// Makes room for this bucket too. Nothing may be in flight.
  void reserve(const TrainedBucket& trained);

  /// Joint. `gradients` carry `loss_scale`; a parameter without one counts as zeros. May wait for an earlier
  /// reduction, which every rank is sure to reach first.
  void submit(TrainedBucket& trained, std::vector<Gradient> gradients, double loss_scale);
  /// Joint. Sends the local sum, if there is one, although its window is not full.
  void flush(TrainedBucket& trained);
  /// Returns once all that was submitted has been issued.
  void drain();

 private:
  void reclaim(SendBuffer& buffer) const;
  /// Without `whole`, the buffer's pieces are sent.
  void send(TrainedBucket& trained, SendBuffer& buffer, const at::Tensor& whole, double scale);
  /// These return the bucket's share of the sum.
  [[nodiscard]] at::Tensor sum_whole(const Bucket& bucket, const at::Tensor& whole, double scale) const;
  [[nodiscard]] at::Tensor sum_pieces(const TrainedBucket& trained, comm::Pieces pieces, bool first,
                                      double scale) const;

  RankContext rank_;
  int accumulation_steps_;
  /// One is packed while the other travels.
  std::array<SendBuffer, 2> buffers_;
  std::uint64_t submitted_ = 0;
  /// The communicator's, or the place for a sum of pieces.
  at::Tensor scratch_;
  partition::Sequencer::Ticket last_;
};

} // namespace dt::runtime
