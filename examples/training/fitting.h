#pragma once

#include <string>

#include "dt/engine.h"
#include "examples/support/console.h"
#include "examples/training/options.h"
#include "examples/training/task.h"

namespace dt::examples {

/// Plans a task's run, and starts the task as planned.
class Fitting {
 public:
  /// Collective. Configures the engine anew, prints the plan and writes plan.json. Throws c10::OutOfMemoryError if the
  /// run does not fit. `earlier_plan` is plan_json() of the run that this one resumes, if any.
  ///
  /// In the rehearsal it never returns.
  Fitting(Engine& engine, Task& task, const TrainingOptions& options, Console& console,
          const std::string& earlier_plan);

  [[nodiscard]] const MemoryChoices& fit() const { return fit_; }
  [[nodiscard]] const std::string& plan_json() const { return plan_json_; }

  /// Collective. Throws c10::OutOfMemoryError if the output folder has no room for the result and a checkpoint, and
  /// warns if it has none for as many as will be kept, or for the exports.
  void check_output_room(std::int64_t checkpoints, std::int64_t exports) const;

  /// Collective. Takes the task up to step 1. On a GPU it then tries each later phase once, and changes nothing.
  [[nodiscard]] Optimizer start(const OptimizerOptions& settings);

 private:
  [[nodiscard]] Optimizer load(const OptimizerOptions& settings, const MemoryChoices& fit);
  [[nodiscard]] Tensors largest_batch(const MemoryChoices& fit) const;
  /// Returns how many steps one look ahead serves, or 0 if the task has none.
  std::int64_t try_look_ahead(const MemoryChoices& fit);
  void try_later_phases(const MemoryChoices& fit) const;

  Engine& engine_;
  Task& task_;
  const TrainingOptions& options_;
  Console& console_;
  MemoryChoices fit_;
  std::int64_t trained_elements_ = 0;
  std::string plan_json_;
  /// try_look_ahead() leaves these rows for largest_batch().
  Tensors precomputed_;
};

} // namespace dt::examples
