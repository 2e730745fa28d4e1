#include "examples/training/look_ahead.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "examples/support/out_of_memory.h"

namespace dt::examples {
namespace {

/// FLUX's results take 2 MiB of host memory for each of these.
constexpr std::int64_t kSamplesInWindow = 96;

} // namespace

std::int64_t steps_in_window(std::int64_t samples) {
  return std::max<std::int64_t>(kSamplesInWindow / samples, 1);
}

Tensors precompute(Engine& engine, const Task& task, const Tensors& cues) {
  const c10::NoGradGuard no_grad;
  Tensors results;
  repeat_until_it_fits(engine, [&] {
    for (const auto& [name, tensor] : task.precompute(upload(cues, engine.device()))) {
      results[name] = tensor.cpu();
    }
  });
  return results;
}

LookAhead::LookAhead(Engine& engine, const Task& task, SampleOrder& order, std::int64_t micro_batch, std::int64_t first,
                     std::int64_t last)
    : engine_(engine),
      task_(task),
      order_(order),
      micro_batch_(micro_batch),
      samples_(micro_batch * engine.config().gradient_accumulation_steps),
      steps_(steps_in_window(samples_)) {
  if (first <= last && task.precomputes()) {
    const std::int64_t begin = (first - 1) / steps_;
    windows_.emplace(((last - 1) / steps_) - begin + 1,
                     [this, begin](std::size_t index) { return cues_of(begin + static_cast<std::int64_t>(index)); },
                     /*threads=*/1, /*depth=*/1);
  }
}

Tensors LookAhead::cues_of(std::int64_t window) const {
  std::vector<Tensors> rows;
  for (std::int64_t row = 0; row < steps_ * samples_; ++row) {
    const std::int64_t own = row % samples_;
    const std::int64_t begin = ((own / micro_batch_ * engine_.world_size()) + engine_.rank()) * micro_batch_;
    rows.push_back(task_.cues(order_.at((window * steps_) + (row / samples_), begin + (own % micro_batch_))));
  }
  return stack(rows);
}

void LookAhead::read(std::int64_t step) {
  if (windows_ && (step - 1) / steps_ != window_) {
    window_ = (step - 1) / steps_;
    precomputed_.clear();
    cues_ = windows_->next();
  }
}

void LookAhead::add_to(std::vector<Tensors>& batches, std::int64_t step) {
  if (windows_ && precomputed_.empty()) {
    precomputed_ = precompute(engine_, task_, cues_);
  }
  std::int64_t row = (step - 1) % steps_ * samples_;
  for (Tensors& batch : batches) {
    for (const auto& [name, tensor] : precomputed_) {
      batch[name] = tensor.narrow(0, row, micro_batch_);
    }
    row += micro_batch_;
  }
}

} // namespace dt::examples
