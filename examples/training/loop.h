#pragma once

#include <filesystem>
#include <optional>

#include "dt/engine.h"
#include "examples/support/console.h"
#include "examples/training/checkpoints.h"
#include "examples/training/options.h"
#include "examples/training/task.h"

namespace dt::examples {

/// Collective. Starts the task, trains, saves and validates. Returns the path of the last validation sheet.
[[nodiscard]] std::optional<std::filesystem::path> train(Engine& engine, Task& task, const TrainingOptions& options,
                                                         Console& console);
[[nodiscard]] inline std::optional<std::filesystem::path> train(Engine& engine, Task& task,
                                                                const TrainingOptions& options,
                                                                Checkpoints& /*checkpoints*/, Console& console) {
  return train(engine, task, options, console);
}

} // namespace dt::examples
