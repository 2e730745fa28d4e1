#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "runtime/optim/optimizer_state.h"
#include "runtime/optim/ring.h"

namespace dt::runtime {

/// Updates state that lives in pinned host memory on the device. While one piece is updated, the next ones are
/// uploaded and the last ones downloaded. The kernels run on the current stream.
class UpdateStream {
 public:
  /// One bucket's shard, as flat tensors.
  struct Shard {
    /// The gradient may be on the device. All else is on the host.
    at::Tensor gradient;
    at::Tensor weights;
    /// These are the arrays of stored_arrays().
    std::vector<at::Tensor> arrays;
    /// The shard's last update has reached the host at this point.
    offload::Fence written;
  };

  UpdateStream(const RankContext& rank, const StateOptions& options);

  /// Returns the point at which the new weights and arrays have reached the host.
  [[nodiscard]] offload::Fence update(const Bucket& bucket, const Shard& shard, const Update& update);

  /// A recomputed block delivers all of its gradients at once, and backward would stand still until the link had taken
  /// them. So they wait in the memory that pieces pass through, if they fit.
  [[nodiscard]] bool can_park(const at::Tensor& gradient) const;
  /// Copies the gradient, on the current stream. unpark() follows, with the point at which the copy has been read.
  [[nodiscard]] at::Tensor park(const at::Tensor& gradient);
  void unpark(const offload::Fence& read) { ring_.release(read); }

 private:
  void update_piece(const Bucket& bucket, const Shard& shard, const Update& update, const Segment& segment,
                    Range piece);
  /// Takes the run as a fused rule would, but with the weights in the masters' place. `rest` is undefined for weights
  /// that have no masters.
  void step(TensorRun run, const at::Tensor& rest) const;
  [[nodiscard]] at::Tensor block_indices(const Bucket& bucket, Range piece) const;

  RankContext rank_;
  const UpdateRule& rule_;
  std::vector<StateArray> rule_arrays_;
  std::int64_t piece_;
  Ring<offload::Fence> ring_;
  /// These hold a piece each, in fp32: the gradient, the masters of bf16 weights, and what the rule asks for.
  at::Tensor gradient_;
  at::Tensor masters_;
  std::vector<at::Tensor> scratch_;
  /// See TensorRun::block_indices.
  at::Tensor blocks_;
};

} // namespace dt::runtime
