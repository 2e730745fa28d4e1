#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <future>
#include <memory>
#include <vector>

#include "dt/optimizer.h"
#include "runtime/bucket.h"
#include "runtime/rank_context.h"

namespace dt::runtime {

/// Elements of a rank's share that step with the same settings.
struct Segment {
  Range range;
  AdamW options;
  std::int64_t step = 1;
};

struct Update {
  std::vector<Segment> segments;
  /// Unscaling and clipping in one.
  double gradient_factor = 1;
  /// Transfers and conversions that may still be reading the weights' home.
  offload::Fences readers;
  std::shared_ptr<Gate::Change> change;
  /// Where valid, a checkpoint is reading the state, and nothing may change it before this is ready.
  std::shared_future<void> saved;
};

/// One array of the state beside the masters, such as a moment, or the scales of its blocks.
struct StateArray {
  const char* name = "";
  at::ScalarType dtype = at::kFloat;
  /// How many weights share an entry. A parameter's last entry may stand for fewer.
  std::int64_t block = 1;
};

/// One bucket's gradient, moments and masters, for this rank's share, on the tier where its update runs.
class OptimizerState : public Masters {
 public:
  OptimizerState() = default;
  virtual ~OptimizerState() = default;
  OptimizerState(const OptimizerState&) = delete;
  OptimizerState& operator=(const OptimizerState&) = delete;

  /// Announces a receive(), so that memory is never taken on the sequencer's thread.
  virtual void expect(bool /*first*/) {}
  /// Where the step's first gradient may be reduced to, in the weights' type, which saves receive() a copy. Undefined
  /// if there is no such place on the CPU.
  [[nodiscard]] virtual at::Tensor first_gradient_place() const { return {}; }
  /// Takes the share of a reduced gradient, which is ready on the collective stream, as the step's first or in
  /// addition. Returns the point after which `reduced` may be reused.
  [[nodiscard]] virtual offload::Fence receive(const at::Tensor& reduced, bool first) = 0;
  /// Of what was received: one double, on the state's tier.
  [[nodiscard]] virtual at::Tensor sum_of_squares() = 0;
  /// Starts the update, and may return before it ends.
  virtual void update(Update update) = 0;

  /// With the masters, all that the next update depends on. The same on every tier for one StateType.
  [[nodiscard]] virtual std::vector<StateArray> arrays() const = 0;
  /// A CPU copy of an array's entries for `range`, which lies within the share and starts at a block. Like read(), it
  /// may be called from any thread while the bucket's gate is open, and waits for no work of the training thread.
  [[nodiscard]] virtual at::Tensor read_array(std::size_t array, Range range) const = 0;
  /// Like write(), it has ended on the device when it returns.
  virtual void write_array(std::size_t array, Range range, const at::Tensor& values) = 0;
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
  /// The gradient is then summed in fp32; otherwise it keeps the weights' type.
  bool accumulates = false;
  /// Over the optimizer's buckets.
  std::int64_t largest_share = 0;
  std::int64_t largest_share_bytes = 0;
  StateType type = StateType::Fp32;
};

/// What OptimizerState::arrays() gives: the two moments, and where they are coded their two scales.
[[nodiscard]] std::vector<StateArray> moment_arrays(StateType type);
/// Whether weights of this type have more bits behind them. Throws InputError if the two do not go together.
[[nodiscard]] bool keeps_masters(StateType type, at::ScalarType weights);

/// These throw InputError unless the groups have one StateType, and unless it is still the one they were prepared with.
void check_state_types(const std::vector<AdamW>& groups);
void check_state_unchanged(const std::vector<AdamW>& groups, StateType prepared);

[[nodiscard]] std::unique_ptr<StateTier> host_tier(const RankContext& rank, const StateOptions& options);
[[nodiscard]] std::unique_ptr<StateTier> device_tier(const RankContext& rank, const StateOptions& options);

} // namespace dt::runtime
