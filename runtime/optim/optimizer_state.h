#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <future>
#include <memory>
#include <vector>

#include "partition/reduction.h"
#include "runtime/optim/statistics.h"
#include "runtime/optim/update_rule.h"
#include "runtime/vocabulary.h"

namespace dt::runtime {

struct Update {
  std::vector<Segment> segments;
  /// The factor that unscales and clips the gradient.
  double gradient_factor = 1;
  /// Transfers and conversions that may still be reading the weights' home.
  offload::Fences readers;
  std::shared_ptr<Gate::Change> change;
  /// If this is valid, a checkpoint is reading the state, and nothing may change it before this is ready.
  std::shared_future<void> saved;
  /// See TensorRun::numbers.
  std::vector<double> numbers;
  std::vector<double> next_numbers;
};

/// One bucket's gradient, moments and masters, for this rank's shard, on the tier where its update runs.
class OptimizerState : public partition::Masters, public partition::GradientSink {
 public:
  OptimizerState() = default;
  virtual ~OptimizerState() = default;
  OptimizerState(const OptimizerState&) = delete;
  OptimizerState& operator=(const OptimizerState&) = delete;

  /// The sum of squares of the gradient that was received, as one double on the state's tier.
  [[nodiscard]] virtual at::Tensor sum_of_squares() = 0;
  /// Starts one of the rule's passes. On the host it has ended once the worker is idle.
  virtual void measure(int pass, const Update& update) = 0;
  /// Starts the update, and may return before it ends.
  virtual void update(Update update) = 0;
  /// Whether an update leaves the gradient multiplied by its factor.
  [[nodiscard]] virtual bool scales_gradient() const { return false; }

  /// These two need every reduction to have been issued, and write_gradient() needs the host worker to be idle.
  [[nodiscard]] virtual at::Tensor read_gradient(Range range) const = 0;
  virtual void write_gradient(Range range, const at::Tensor& values) = 0;
  [[nodiscard]] at::Tensor read_field(int field, Range range) const final {
    return field == partition::kGradientField ? read_gradient(range)
                                              : read_array(field - partition::kFirstArrayField, range);
  }

  /// A CPU copy of the entries of one of UpdateRule::arrays() for `range`, which lies within the shard and starts at a
  /// block. Like read(), it may be called from any thread while the bucket's gate is open, and waits for no work of the
  /// training thread.
  [[nodiscard]] virtual at::Tensor read_array(std::size_t array, Range range) const = 0;
  /// Like write(), it has ended on the device when it returns.
  virtual void write_array(std::size_t array, Range range, const at::Tensor& values) = 0;

  [[nodiscard]] virtual const Statistics& statistics() const = 0;
  /// These two are like read_array() and write_array(), for entries of Statistics::memory().
  [[nodiscard]] virtual at::Tensor read_statistics(Range range) const = 0;
  virtual void write_statistics(Range range, const at::Tensor& values) = 0;
};

/// Makes the states of one optimizer, and owns the buffers that they share.
class StateTier {
 public:
  StateTier() = default;
  virtual ~StateTier() = default;
  StateTier(const StateTier&) = delete;
  StateTier& operator=(const StateTier&) = delete;

  [[nodiscard]] virtual std::unique_ptr<OptimizerState> make_state(Bucket& bucket) = 0;
};

struct StateOptions {
  const UpdateRule& rule;
  /// An accumulated gradient is summed in fp32. Otherwise it keeps the weights' type.
  bool accumulates = false;
  /// The weights have no home in memory, and are one more array of the state.
  bool stores_weights = false;
  /// The elements and the bytes of the largest shard among the optimizer's buckets.
  std::int64_t largest_shard = 0;
  std::int64_t largest_shard_bytes = 0;
};

[[nodiscard]] std::unique_ptr<StateTier> host_tier(const RankContext& rank, const StateOptions& options);
[[nodiscard]] std::unique_ptr<StateTier> device_tier(const RankContext& rank, const StateOptions& options);

} // namespace dt::runtime
