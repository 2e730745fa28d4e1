#pragma once

#include <cstdint>
#include <filesystem>

#include "dt/engine.h"
#include "examples/training/options.h"
#include "examples/training/task.h"

namespace dt::examples {

/// Collective. The ranks share out the pictures, and rank 0 writes them and their sheet to `validation/step-N`.
/// Returns the sheet's path. The task must have a validation prompt.
[[nodiscard]] std::filesystem::path validate(Engine& engine, const Task& task, const TrainingOptions& options,
                                             const Fit& fit, std::int64_t step);

} // namespace dt::examples
