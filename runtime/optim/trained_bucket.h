#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/optim/optimizer_state.h"

namespace dt::runtime {

/// A bucket as its optimizer has it.
struct TrainedBucket : partition::GradientBucket {
  struct Member {
    /// A parameter without a group is left out of the next update.
    std::optional<std::size_t> group;
    std::int64_t steps = 0;
    /// The parameter has a gradient. Once backward has ended, that is so on all ranks if it was on any.
    bool touched = false;

    [[nodiscard]] bool is_stepping() const { return touched && group.has_value(); }
  };

  /// The state is the gradient's sink too.
  std::unique_ptr<OptimizerState> state;
  /// There is one for each of the bucket's parameters.
  std::vector<Member> members;
  /// The gradient is what its home holds, times this. Clipping so costs no pass of its own.
  double clip = 1;

  /// Multiplies that factor into the home, which must come before anything is added there.
  void apply_clip() {
    if (const double factor = std::exchange(clip, 1); factor != 1 && reduced) {
      state->write_gradient(bucket.shard, state->read_gradient(bucket.shard).to(at::kFloat).mul_(factor));
    }
  }

  void forget_gradient() {
    reduced = false;
    clip = 1;
    local_sum_pending = false;
  }
};

} // namespace dt::runtime
