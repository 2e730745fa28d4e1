#pragma once

#include <cstdint>
#include <optional>

#include "dt/engine.h"
#include "examples/support/read_ahead.h"
#include "examples/training/look_ahead.h"
#include "examples/training/recovery.h"
#include "examples/training/task.h"

namespace dt::examples {

struct StepMetrics {
  std::int64_t step = 0;
  double loss = 0;
  double lr = 0;
  double grad_norm = 0;
  double seconds = 0;
  std::optional<std::int64_t> peak_device_bytes;
  /// This is the held-out loss after the step, where that was measured.
  std::optional<double> validation_loss;
  /// The gradient was not finite, so nothing changed.
  bool skipped = false;
};

/// Takes a task's optimizer steps, in micro-batches of the size that was planned, and reads their data ahead.
class Steps {
 public:
  struct Span {
    /// Steps count from 1.
    std::int64_t first = 1;
    std::int64_t last = 0;
  };

  Steps(Engine& engine, const Task& task, SampleOrder& order, const MemoryChoices& fit, Span span, int loader_threads);

  /// Collective. Takes the next step, at the optimizer's present learning rates. After a SharedFailure the step has
  /// changed nothing.
  [[nodiscard]] StepMetrics take(Optimizer& optimizer);

 private:
  [[nodiscard]] Tensors micro_batch(std::int64_t index) const;
  [[nodiscard]] at::Tensor gather_gradients(std::vector<Tensors>& batches, std::int64_t step, Optimizer& optimizer);

  Engine& engine_;
  const Task& task_;
  SampleOrder& order_;
  std::int64_t size_;
  std::int64_t accumulation_;
  std::int64_t first_;
  std::int64_t next_;
  GradientAccumulator accumulator_;
  LookAhead look_ahead_;
  ReadAhead<Tensors> batches_;
};

/// This is how many steps in a row the engine skips before it gives up.
inline constexpr std::int64_t kHopelessSteps = 10;

/// Collective. Says whether the weights, as they are after `step`, give a finite loss on any sample that is tried: one
/// for each rank from each of the last kHopelessSteps steps. A step's own loss would show neither what its update did,
/// nor whether the weights or the sample were to blame.
[[nodiscard]] bool loss_is_finite(Engine& engine, const Task& task, SampleOrder& order, std::int64_t step);

} // namespace dt::examples
