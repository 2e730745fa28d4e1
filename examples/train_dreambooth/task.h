#pragma once

#include <memory>

#include "dt/engine.h"
#include "examples/support/console.h"
#include "examples/train_dreambooth/options.h"
#include "examples/training/task.h"

namespace dt::examples {

/// Collective. DreamBooth, of the whole model or of a LoRA. `source` and `shared` outlive it. Throws InputError.
[[nodiscard]] std::unique_ptr<Task> make_dreambooth_task(const ModelSource& source, const DiffusionOptions& shared,
                                                         const DreamBoothOptions& options, Engine& engine,
                                                         Console& console);

} // namespace dt::examples
