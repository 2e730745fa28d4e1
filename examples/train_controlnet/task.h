#pragma once

#include <memory>

#include "dt/engine.h"
#include "examples/support/console.h"
#include "examples/train_controlnet/options.h"
#include "examples/training/task.h"

namespace dt::examples {

/// Collective. A ControlNet, trained as diffusers' scripts train it. `source` and `shared` outlive it. Throws
/// InputError.
[[nodiscard]] std::unique_ptr<Task> make_controlnet_task(const ModelSource& source, const DiffusionOptions& shared,
                                                         const ControlNetOptions& options, Engine& engine,
                                                         Console& console);

} // namespace dt::examples
