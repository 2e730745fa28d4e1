#include "examples/training/steps.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <chrono>
#include <cmath>

#include "dt/errors.h"
#include "dt/plan.h"
#include "examples/data/ranks.h"
#include "examples/support/out_of_memory.h"

namespace dt::examples {

Steps::Steps(Engine& engine, const Task& task, SampleOrder& order, const MemoryChoices& fit, Span span,
             int loader_threads)
    : engine_(engine),
      task_(task),
      order_(order),
      size_(fit.micro_batch),
      accumulation_(engine.config().gradient_accumulation_steps),
      first_(span.first),
      next_(span.first),
      accumulator_(engine, task),
      look_ahead_(engine, task, order, size_, span.first, span.last),
      batches_(
          std::max<std::int64_t>(span.last - span.first + 1, 0) * accumulation_,
          [this](std::size_t index) { return micro_batch(static_cast<std::int64_t>(index)); }, loader_threads,
          loader_threads + accumulation_) {}

/// This rank's part of a micro-batch, counted from the first step of the span.
Tensors Steps::micro_batch(std::int64_t index) const {
  const std::int64_t begin = ((index % accumulation_ * engine_.world_size()) + engine_.rank()) * size_;
  std::vector<Tensors> examples;
  for (std::int64_t place = begin; place < begin + size_; ++place) {
    examples.push_back(task_.example(order_.at(first_ - 1 + (index / accumulation_), place)));
  }
  return stack(examples);
}

// Running out of memory, or meeting a weight file that has changed, does no harm to the state. But only a lone rank can
// save it then: other ranks would be in the middle of their reductions.
at::Tensor Steps::gather_gradients(std::vector<Tensors>& batches, std::int64_t step, Optimizer& optimizer) {
  try {
    look_ahead_.add_to(batches, step);
    return accumulator_.run(batches, step, optimizer);
  } catch (const std::exception& error) {
    const bool harmless = dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
                          dynamic_cast<const InputError*>(&error) != nullptr;
    if (!harmless || engine_.world_size() > 1) {
      throw;
    }
    engine_.trim();
    if (failure_of([&] { optimizer.zero_grad(); })) { // A backward that updates has changed weights already.
      throw;
    }
    throw SharedFailure(std::current_exception());
  }
}

StepMetrics Steps::take(Optimizer& optimizer) {
  const auto start = std::chrono::steady_clock::now();
  const std::int64_t step = next_++;
  enter_phase(engine_, kTrainingPhase);
  std::vector<Tensors> batches(accumulation_);
  fail_together(engine_, failure_of([&] {
                  std::ranges::generate(batches, [&] { return batches_.next(); });
                  look_ahead_.read(step);
                }));
  const at::Tensor loss_sum = gather_gradients(batches, step, optimizer);
  // Read afterwards, it would wait for an update on the device, beside which the next weights should be arriving.
  const double mean_loss = loss_sum.item<double>() / static_cast<double>(accumulation_);
  const StepResult result = optimizer.step_now().value_or(StepResult{});

  StepMetrics metrics{.step = step,
                      .loss = engine_.all_reduce({mean_loss}, Reduction::Mean)[0],
                      .lr = optimizer.options().lr,
                      .grad_norm = result.grad_norm,
                      .skipped = result.skipped};
  if (const auto peak = engine_.memory().peak_device_bytes) {
    metrics.peak_device_bytes = std::llround(engine_.all_reduce({static_cast<double>(*peak)}, Reduction::Max)[0]);
  }
  metrics.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return metrics;
}

bool loss_is_finite(Engine& engine, const Task& task, SampleOrder& order, std::int64_t step) {
  const c10::NoGradGuard no_grad;
  for (std::int64_t tried = step; tried > std::max<std::int64_t>(step - kHopelessSteps, 0); --tried) {
    double loss = 0;
    const auto try_sample = [&] {
      const Tensors batch = stack({task.example(order.at(tried - 1, engine.rank()))});
      repeat_until_it_fits(engine, [&] { loss = task.loss(upload(batch, engine.device()), tried).item<double>(); });
    };
    fail_together(engine, failure_of(try_sample));
    if (anywhere(engine, std::isfinite(loss))) {
      return true;
    }
  }
  return step == 0;
}

} // namespace dt::examples
