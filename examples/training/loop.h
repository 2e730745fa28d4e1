#pragma once

#include <filesystem>
#include <optional>

#include "dt/engine.h"
#include "examples/support/console.h"
#include "examples/training/checkpoints.h"
#include "examples/training/options.h"
#include "examples/training/task.h"

namespace dt::examples {

/// Collective. Starts the task, resumes, trains, saves and validates. Returns the path of the last validation sheet.
/// Throws Interrupted if a signal stops it.
[[nodiscard]] std::optional<std::filesystem::path> train(Engine& engine, Task& task, const TrainingOptions& options,
                                                         Checkpoints& checkpoints, Console& console);

} // namespace dt::examples
