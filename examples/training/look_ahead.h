#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "dt/engine.h"
#include "examples/support/read_ahead.h"
#include "examples/training/task.h"

namespace dt::examples {

/// Says how many steps one call of Task::precompute serves, where a rank takes `samples` in a step.
[[nodiscard]] std::int64_t steps_in_window(std::int64_t samples);

/// Runs Task::precompute on stacked cues, from the CPU and back to it.
[[nodiscard]] Tensors precompute(Engine& engine, const Task& task, const Tensors& cues);

/// Precomputes for a window of steps at once, so that the weights for that come to the GPU once in a window.
///
/// Windows count from step 1 and are always whole. A sample so has the same row in a product of the same shape wherever
/// a run was resumed, and gets the same bits.
class LookAhead {
 public:
  /// It serves the steps from `first` to `last`, which count from 1.
  LookAhead(Engine& engine, const Task& task, SampleOrder& order, std::int64_t micro_batch, std::int64_t first,
            std::int64_t last);

  /// Waits for the cues that `step` needs, and throws what reading them threw.
  void read(std::int64_t step);
  /// Adds the precomputed rows to the step's micro-batches, after read().
  void add_to(std::vector<Tensors>& batches, std::int64_t step);

 private:
  [[nodiscard]] Tensors cues_of(std::int64_t window) const;

  Engine& engine_;
  const Task& task_;
  SampleOrder& order_;
  std::int64_t micro_batch_;
  std::int64_t samples_;
  std::int64_t steps_;
  std::int64_t window_ = -1;
  Tensors cues_;
  Tensors precomputed_;
  /// It is empty if the task has nothing to precompute.
  std::optional<ReadAhead<Tensors>> windows_;
};

} // namespace dt::examples
