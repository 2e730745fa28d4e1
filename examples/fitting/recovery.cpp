#include "examples/fitting/recovery.h"

#include <fmt/format.h>

#include <algorithm>

#include "dt/plan.h"
#include "dt/rehearsal.h"

namespace dt::examples {
namespace {

/// A plan for a smaller budget gives up the cache first, so the phase that failed gains all of that.
[[noreturn]] void give_up(Engine& engine, const c10::OutOfMemoryError& error) {
  const std::int64_t budget = engine.config().device_memory.value_or(0);
  const std::int64_t less = std::clamp(engine.memory().device["cached weights"], budget / 8, budget / 2);
  C10_THROW_ERROR(OutOfMemoryError,
                  fmt::format("{}\nThe device has less room than was planned for. Run again, or resume, with "
                              "--device_memory {}MiB: the plan then leaves {} MiB more unused.",
                              error.what_without_backtrace(), (budget - less) >> 20, less >> 20));
}

bool may_recover(const Engine& engine) {
  return !rehearsing() && !engine.device().is_cpu();
}

} // namespace

void repeat_until_it_fits(Engine& engine, const std::function<void()>& work, const std::function<bool()>& ask_less) {
  while (true) {
    try {
      work();
      return;
    } catch (const c10::OutOfMemoryError& error) {
      if (!may_recover(engine)) {
        throw;
      }
      if (!make_room(engine) && !(ask_less && ask_less())) {
        give_up(engine, error);
      }
      fmt::print(stderr, "dt: rank {} ran out of device memory, and repeats its work with less.\n", engine.rank());
    }
  }
}

at::Tensor Backwards::run(const std::vector<Tensors>& batches, std::int64_t step, Optimizer& optimizer) {
  if (engine_.world_size() > 1 && may_recover(engine_)) {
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

at::Tensor Backwards::run_once(const std::vector<Tensors>& batches, std::int64_t step) const {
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
