#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>
#include <deque>
#include <future>
#include <memory>
#include <vector>

#include "partition/placement.h"
#include "partition/reduction.h"
#include "runtime/optim/statistics.h"
#include "runtime/optim/update_rule.h"
#include "runtime/vocabulary.h"

namespace dt::runtime {

class Pager;

/// An update on the device takes this many elements at a time, which is enough to outlast its operators' launches.
inline constexpr std::int64_t kDevicePiece = std::int64_t{1} << 22;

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
  /// The pager's copy of the weights, if it has kept one. Only a state that is_streamed() gets it, and updates it too.
  at::Tensor resident;
};

/// One bucket's gradient, moments and masters, for this rank's shard, on the tier where its update runs.
class OptimizerState : public partition::Masters, public partition::GradientSink {
 public:
  OptimizerState() = default;
  virtual ~OptimizerState() = default;
  OptimizerState(const OptimizerState&) = delete;
  OptimizerState& operator=(const OptimizerState&) = delete;

  /// The sum of squares of the gradient that was received, as one double where it was summed.
  [[nodiscard]] virtual at::Tensor sum_of_squares() = 0;
  /// Starts one of the rule's passes. On the host it has ended once the worker is idle.
  virtual void measure(int pass, const Update& update) = 0;
  /// Starts the update, and may return before it ends.
  virtual void update(Update update) = 0;
  /// Takes the place of receive(), measure() and update() where no gradients are kept. `reduced` is ready on the
  /// current and the collective stream. Returns the point after which it may be reused.
  [[nodiscard]] virtual offload::Fence consume(const at::Tensor& reduced, Update update) = 0;
  /// Whether the state lives on the host, and visits the device for its update.
  [[nodiscard]] virtual bool is_streamed() const { return false; }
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
  /// Says that nothing after the updates that have been issued reads the gradients, until new ones come.
  virtual void release_gradients() {}
};

struct StateOptions {
  const UpdateRule& rule;
  /// An accumulated gradient is summed in fp32. Otherwise it keeps the weights' type.
  bool accumulates = false;
  bool keeps_gradients = true;
  /// The weights have no home in memory, and are one more array of the state.
  bool stores_weights = false;
  /// The elements and the bytes of the largest shard among the optimizer's buckets.
  std::int64_t largest_shard = 0;
  std::int64_t largest_shard_bytes = 0;
  std::int64_t total_shard_bytes = 0;
  /// See Config::gradient_queue.
  std::int64_t gradient_queue = 0;
  /// The state of these buckets is updated on the device, although it lives on the host.
  std::vector<const Bucket*> streamed;

  [[nodiscard]] bool streams(const Bucket& bucket) const { return std::ranges::count(streamed, &bucket) > 0; }
};

/// The options for the trained ones among a model's buckets. Throws InputError if the rule cannot work as placed.
[[nodiscard]] StateOptions state_options(const std::vector<OptimizerOptions>& groups,
                                         const partition::Placement& placement, bool accumulates,
                                         const std::deque<Bucket>& buckets);

/// The sum of squares of whole blocks on the device, as one double there.
[[nodiscard]] at::Tensor squares_on_device(const at::Tensor& gradient);

[[nodiscard]] std::unique_ptr<StateTier> host_tier(const RankContext& rank, const StateOptions& options);
/// It lends the memory of released gradients to `pager`.
[[nodiscard]] std::unique_ptr<StateTier> device_tier(const RankContext& rank, const StateOptions& options,
                                                     Pager& pager);

} // namespace dt::runtime
