#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "dt/engine.h"
#include "examples/training/options.h"
#include "examples/training/task.h"

// These functions word what a run says of itself at its start and at its end.
namespace dt::examples {

/// Holds how long a run is, and at which of its steps it does more than train.
struct Timetable {
  const TrainingOptions& options;
  std::int64_t steps = 0;
  std::int64_t steps_per_epoch = 1;

  /// Steps count from 1, and the last step is due for both.
  [[nodiscard]] bool images_due(std::int64_t step) const { return images_until(step) > images_until(step - 1); }
  [[nodiscard]] bool held_out_due(std::int64_t step) const { return held_out_until(step) > held_out_until(step - 1); }

  /// Each counts how often its work has been due up to and including the step.
  [[nodiscard]] std::int64_t images_until(std::int64_t step) const;
  [[nodiscard]] std::int64_t held_out_until(std::int64_t step) const;
};

/// Gives lines on the optimizer and the run's length, and a note for each default that hurts. `rate` is the peak rate.
[[nodiscard]] std::vector<std::string> describe_course(const Engine& engine, const Timetable& timetable,
                                                       std::int64_t samples, double rate);

/// Gives a line on how long the steps after `done` will take, with their validations. Gives nothing if the plan models
/// no time, as on the CPU.
[[nodiscard]] std::optional<std::string> modelled_time(const std::string& plan_json, const Timetable& timetable,
                                                       std::int64_t done);
/// Gives that line from the time that one step took.
[[nodiscard]] std::string measured_time(const Timetable& timetable, std::int64_t step, double seconds);

/// Gives a line for each thing that the run has left, with what opens it. `result` holds the result's files, from the
/// output folder.
[[nodiscard]] std::vector<std::string> describe_files(const Task& task, const TrainingOptions& options,
                                                      const std::vector<std::string>& result,
                                                      const std::vector<std::filesystem::path>& exports,
                                                      const std::filesystem::path& checkpoint);

} // namespace dt::examples
