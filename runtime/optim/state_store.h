#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "runtime/optim/optimizer_state.h"

namespace dt::runtime {

/// A part of a bucket's state, while it is in host memory.
struct StateWindow {
  /// The range counts the bucket's elements, and begins and ends at a block.
  Range range;
  /// Flat CPU tensors, one for each of the store's arrays, with the entries for `range`.
  std::vector<at::Tensor> arrays;
};

/// Where the arrays of one bucket's shard lie between updates on the host. They start as zeros. Gradients are not
/// among them.
class StateStore {
 public:
  enum class Use : std::uint8_t {
    Read,
    /// The visitor reads and writes.
    Change,
    /// The visitor reads, in a visit that expect_visit() announced.
    Measure,
    /// The visitor reads and writes, in such a visit.
    Update
  };
  using Visitor = std::function<void(const StateWindow&)>;

  StateStore() = default;
  virtual ~StateStore() = default;
  StateStore(const StateStore&) = delete;
  StateStore& operator=(const StateStore&) = delete;

  /// Called on the training thread. The host worker will visit the whole shard once, and the stores in this order.
  /// Until then the arrays may be read by others, but do not change.
  virtual void expect_visit(std::uint32_t /*wanted*/) {}

  /// Shows windows that do not overlap and together cover `range`, which they may exceed. Any thread may call it.
  /// Array i may be undefined unless bit i of `wanted` is set.
  virtual void visit(Range range, Use use, const Visitor& visitor, std::uint32_t wanted) = 0;
};

/// The arrays are the rule's; then the masters' rest, if any; then the weights, if StateOptions::stores_weights.
[[nodiscard]] std::vector<StateArray> stored_arrays(const Bucket& bucket, const StateOptions& options);

/// It is given the bucket's stored_arrays().
using StoreMaker = std::function<std::unique_ptr<StateStore>(const Bucket&, const std::vector<StateArray>&)>;

/// A tier that updates on the host, with each bucket's arrays in the store that `make_store` gives it. The tier keeps
/// that function, and what it captures, for longer than the stores. Stores that read ahead need all updates to be
/// posted before the first has ended.
[[nodiscard]] std::unique_ptr<StateTier> stored_tier(const RankContext& rank, const StateOptions& options,
                                                     StoreMaker make_store, bool reads_ahead = false);

} // namespace dt::runtime
