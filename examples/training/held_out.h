#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "dt/engine.h"
#include "examples/training/task.h"

// These functions measure the loss on the task's held-out examples, whose noise is the same at every step.
namespace dt::examples {

inline constexpr const char* kHeldOutPhase = "held-out loss";

/// Computes one full batch of the largest examples, and keeps nothing.
void try_held_out_loss(Engine& engine, const Task& task, const MemoryChoices& fit);

/// Collective. The ranks share the examples out. Between batches they call `stops` together, and give nothing if it
/// says so. Throws SharedFailure.
[[nodiscard]] std::optional<double> held_out_loss(Engine& engine, const Task& task, const MemoryChoices& fit,
                                                  std::int64_t step, const std::function<bool()>& stops);

} // namespace dt::examples
