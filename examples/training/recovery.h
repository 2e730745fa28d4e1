#pragma once

#include <cstdint>
#include <vector>

#include "dt/engine.h"
#include "examples/training/task.h"

namespace dt::examples {

/// Gathers a step's gradients. One rank survives running out of memory, with the same result. Several cannot, since
/// the others are in the middle of their reductions: they stop, and name the budget that would do.
class GradientAccumulator {
 public:
  GradientAccumulator(Engine& engine, const Task& task) : engine_(engine), task_(task) {}

  /// Collective. Takes the micro-batches on the CPU, and returns the sum of their losses, on the device.
  [[nodiscard]] at::Tensor run(const std::vector<Tensors>& batches, std::int64_t step, Optimizer& optimizer);

 private:
  [[nodiscard]] at::Tensor run_once(const std::vector<Tensors>& batches, std::int64_t step) const;

  Engine& engine_;
  const Task& task_;
  /// Into how many parts each micro-batch has had to be cut.
  std::int64_t parts_ = 1;
};

} // namespace dt::examples
