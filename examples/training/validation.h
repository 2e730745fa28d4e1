#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>

#include "dt/engine.h"
#include "examples/training/options.h"
#include "examples/training/task.h"

namespace dt::examples {

inline constexpr const char* kSampling = "sampling";
inline constexpr const char* kDecoding = "decoding";

/// Gives the most images that one rank draws in a validation.
[[nodiscard]] std::int64_t images_of_one_rank(const Engine& engine, const Task& task, const TrainingOptions& options);

/// Goes through a validation's phases in short, on one rank's full batch, and keeps nothing.
void try_validation(Engine& engine, const Task& task, const TrainingOptions& options, const MemoryChoices& fit);

/// Collective. The ranks share out the images, and rank 0 writes them and their sheet to `validation/step-N`.
/// Returns the sheet's path. The task must have a validation prompt. Between sampling steps all ranks call `pause`
/// together, which may throw on all of them. Any other failure is a SharedFailure.
[[nodiscard]] std::filesystem::path validate(Engine& engine, const Task& task, const TrainingOptions& options,
                                             const MemoryChoices& fit, OutputFolder& output, std::int64_t step,
                                             const std::function<void()>& pause);

} // namespace dt::examples
