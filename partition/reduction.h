#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "partition/bucket.h"
#include "partition/rank_context.h"

namespace dt::partition {

/// One rank's gradient for one parameter of a bucket.
struct Gradient {
  std::size_t parameter = 0;
  at::Tensor values;
};

/// What an optimizer has accumulated since its last step. It is the same on every rank.
struct AccumulationWindow {
  int micro_batches = 0;
  /// The loss scale that the accumulated gradients carry.
  double loss_scale = 1;
  /// The number of the backward that was last counted, from 1.
  std::int64_t last_backward = 0;
  /// A step has found the window not yet full, and no backward has reached it since.
  bool resting = false;

  /// A backward is a micro-batch of the optimizers that it reaches, on any rank.
  void count(std::int64_t backward, double scale) {
    if (std::exchange(last_backward, backward) != backward) {
      loss_scale = micro_batches++ == 0 ? scale : loss_scale;
      resting = false;
    }
  }
};

/// Where this rank's shard of a bucket's gradient is accumulated.
class GradientSink {
 public:
  /// Announces a receive(), so that memory is never taken on the sequencer's thread.
  virtual void expect(bool /*first*/) {}
  /// Where the step's first gradient may be reduced to, in the weights' type, which saves receive() a copy. It is
  /// undefined if there is no such place on the CPU.
  [[nodiscard]] virtual at::Tensor first_gradient_place() const { return {}; }
  /// Takes the shard of a reduced gradient, which is ready on the collective stream, as the step's first or in
  /// addition. Returns the point after which `reduced` may be reused.
  [[nodiscard]] virtual offload::Fence receive(const at::Tensor& reduced, bool first) = 0;

 protected:
  ~GradientSink() = default;
};

/// What one reduction sends. See Note [Issued and done].
struct SendBuffer {
  /// Memory of dt's own, as bytes, and the whole bucket's gradient within it.
  at::Tensor bytes;
  at::Tensor whole;
  /// The gradients as autograd made them, where they are summed in place. The sequencer's thread only reads them,
  /// since freeing a tensor that Python has seen takes the interpreter's lock.
  std::vector<comm::Piece> pieces;
  Sequencer::Ticket ticket;
  offload::Fence free;
};

/// A trained bucket's gradient on its way from autograd to its sink.
struct GradientBucket {
  Bucket& bucket;
  AccumulationWindow& window;
  GradientSink& sink;
  /// The sink has been sent a gradient since the last step.
  bool reduced = false;
  /// The bucket's place among all submissions to the reducer.
  std::uint64_t last_submitted = 0;
  /// This rank's whole gradient in fp32, where ranks accumulate locally.
  SendBuffer local_sum;
  bool local_sum_pending = false;
};

/// One way to sum a bucket's gradients over the ranks.
class Reduction {
 public:
  virtual ~Reduction() = default;

  virtual void reserve(const GradientBucket& gradients, std::span<SendBuffer> buffers) = 0;
  /// Runs on the training thread. `gradients` are sorted by parameter, and a parameter may have several.
  virtual void fill(SendBuffer& buffer, const Bucket& bucket, const std::vector<Gradient>& gradients) const = 0;
  /// Collective. Returns this rank's shard of `scale` times the sum. `first` is as for GradientSink::receive.
  [[nodiscard]] virtual at::Tensor sum(const SendBuffer& buffer, const GradientBucket& target, bool first,
                                       double scale) const = 0;
};

[[nodiscard]] std::unique_ptr<Reduction> reduction_for(const RankContext& rank);

/// The part of a bucket's `whole` gradient that `gradient` belongs in, in its shape.
[[nodiscard]] at::Tensor place_of(const Gradient& gradient, const Bucket& bucket, const at::Tensor& whole);

} // namespace dt::partition
