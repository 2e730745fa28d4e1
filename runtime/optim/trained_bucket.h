#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/bucket.h"
#include "runtime/optim/optimizer_state.h"

namespace dt::runtime {

/// What an optimizer has gathered since its last step. It is the same on every rank.
struct AccumulationWindow {
  int micro_batches = 0;
  /// The loss scale that the gathered gradients carry.
  double loss_scale = 1;
  /// The backward that was last counted, from 1.
  std::int64_t last_backward = 0;
  /// A step has found the window not yet full, and no gradient has come since.
  bool resting = false;

  /// A backward is a micro-batch of the optimizers that it reaches, on any rank.
  void count(std::int64_t backward, double scale) {
    if (std::exchange(last_backward, backward) != backward && micro_batches++ == 0) {
      loss_scale = scale;
    }
    resting = false;
  }
};

/// A buffer on the device that a reduction uses. See Note [Issued and done].
struct SendBuffer {
  at::Tensor data;
  /// In its place, where the gradients are summed as they lie. The sequencer's thread only reads them: freeing a tensor
  /// that Python has seen takes the interpreter's lock.
  std::vector<comm::Piece> pieces;
  partition::Sequencer::Ticket ticket;
  offload::Fence free;
};

struct TrainedBucket {
  struct Member {
    std::size_t group = 0;
    std::int64_t steps = 0;
    /// This rank has had a gradient for it since the last step.
    bool touched = false;
  };

  Bucket& bucket;
  AccumulationWindow& window;
  std::unique_ptr<OptimizerState> state;
  /// One for each of the bucket's parameters.
  std::vector<Member> members;
  /// The state has been sent a gradient since the last step.
  bool reduced = false;
  /// What Engine::clip_grad_norm has scaled that gradient by.
  double clip = 1;
  /// Its place among all submissions to the reducer.
  std::uint64_t last_submitted = 0;

  /// Where ranks accumulate locally, this rank's whole gradient in fp32.
  SendBuffer local_sum;
  bool local_sum_pending = false;
};

} // namespace dt::runtime
