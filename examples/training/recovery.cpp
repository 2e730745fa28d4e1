#include "examples/training/recovery.h"

#include <algorithm>
#include <utility>

#include "examples/support/out_of_memory.h"

namespace dt::examples {

at::Tensor GradientAccumulator::run(const std::vector<Tensors>& batches, std::int64_t step, Optimizer& optimizer) {
  // Other ranks would not repeat their part, and an update in backward cannot be taken back.
  if ((engine_.world_size() > 1 || engine_.config().update_in_backward) && may_recover(engine_)) {
    try {
      return run_once(batches, step);
    } catch (const c10::OutOfMemoryError& error) {
      give_up(engine_, error);
    }
  }
  const std::int64_t rows = batches.front().begin()->second.size(0);
  at::Tensor loss;
  bool repeating = false;
  repeat_until_it_fits(
      engine_,
      [&] {
        if (std::exchange(repeating, true)) {
          engine_.trim();
          optimizer.zero_grad();
        }
        loss = run_once(batches, step);
      },
      [&] { return std::exchange(parts_, std::min(2 * parts_, rows)) < rows; });
  return loss;
}

at::Tensor GradientAccumulator::run_once(const std::vector<Tensors>& batches, std::int64_t step) const {
  at::Tensor sum;
  for (const Tensors& batch : batches) {
    const std::int64_t rows = batch.begin()->second.size(0);
    for (std::int64_t part = 0; part < parts_; ++part) {
      const std::int64_t first = rows * part / parts_;
      const std::int64_t count = (rows * (part + 1) / parts_) - first;
      Tensors piece;
      for (const auto& [name, tensor] : batch) {
        piece[name] = tensor.narrow(0, first, count);
      }
      at::Tensor loss = task_.loss(upload(std::move(piece), engine_.device()), step);
      loss = parts_ > 1 ? loss.mul(static_cast<double>(count) / static_cast<double>(rows)) : loss;
      engine_.backward(loss);
      sum = sum.defined() ? sum.add(loss.detach()) : loss.detach();
    }
  }
  return sum;
}

} // namespace dt::examples
