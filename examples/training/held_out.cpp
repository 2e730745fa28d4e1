#include "examples/training/held_out.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <map>

#include "dt/plan.h"
#include "examples/data/ranks.h"
#include "examples/support/out_of_memory.h"

namespace dt::examples {
namespace {

using Places = std::vector<std::size_t>;

/// Each batch holds examples of one shape class.
std::vector<Places> held_out_batches(const Task& task, std::size_t size) {
  std::map<std::size_t, Places> members;
  const std::vector<std::size_t> classes = task.held_out_classes();
  for (std::size_t place = 0; place < classes.size(); ++place) {
    members[classes[place]].push_back(place);
  }
  std::vector<Places> batches;
  for (const auto& [shape_class, places] : members) {
    for (std::size_t i = 0; i < places.size(); ++i) {
      (i % size == 0 ? batches.emplace_back() : batches.back()).push_back(places[i]);
    }
  }
  return batches;
}

double summed_loss(Engine& engine, const Task& task, const std::vector<Tensors>& examples, std::int64_t step) {
  const c10::NoGradGuard no_grad;
  double mean = 0;
  repeat_until_it_fits(engine,
                       [&] { mean = task.loss(upload(stack(examples), engine.device()), step).item<double>(); });
  return mean * static_cast<double>(examples.size());
}

} // namespace

void try_held_out_loss(Engine& engine, const Task& task, const MemoryChoices& fit) {
  const std::vector<Places> batches = held_out_batches(task, fit.images_at_once);
  if (batches.empty()) {
    return;
  }
  const Tensors largest =
      largest_example(task.held_out_classes(), [&](std::size_t place) { return task.held_out_example(place); });
  const std::int64_t rounds = (std::ssize(batches) + engine.world_size() - 1) / engine.world_size();
  const std::size_t rows = std::ranges::max(batches, {}, std::ranges::size).size();
  enter_phase(engine, kHeldOutPhase, static_cast<double>(rounds));
  summed_loss(engine, task, std::vector(rows, largest), 1);
}

std::optional<double> held_out_loss(Engine& engine, const Task& task, const MemoryChoices& fit, std::int64_t step,
                                    const std::function<bool()>& stops) {
  const std::vector<Places> batches = held_out_batches(task, fit.images_at_once);
  enter_phase(engine, kHeldOutPhase);
  double sum = 0;
  for (std::size_t round = 0; round < batches.size(); round += engine.world_size()) {
    if (stops()) {
      return std::nullopt;
    }
    const auto measure = [&] {
      std::vector<Tensors> examples;
      for (const std::size_t place : batches[round + engine.rank()]) {
        examples.push_back(task.held_out_example(place));
      }
      sum += summed_loss(engine, task, examples, step);
    };
    fail_together(engine, round + engine.rank() < batches.size() ? failure_of(measure) : nullptr);
  }
  return engine.all_reduce({sum}, Reduction::Sum)[0] / static_cast<double>(task.held_out_classes().size());
}

} // namespace dt::examples
