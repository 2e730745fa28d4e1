#pragma once

#include <optional>
#include <string>

// NVIDIA's driver, asked directly. It answers where the CUDA runtime cannot start, and in a build that has none.
namespace dt::offload::cuda {

/// Null if there is no driver, or it lacks the function.
[[nodiscard]] void* driver_function(const char* name);

struct Driver {
  /// The newest CUDA that it supports, as 1000 * major + 10 * minor.
  int cuda_version = 0;
  /// The machine has a GPU, but CUDA_VISIBLE_DEVICES starts with one that it does not have.
  bool wrong_choice = false;
};

/// Nothing on a machine without an NVIDIA GPU, or if CUDA_VISIBLE_DEVICES is meant to hide them all. A driver that
/// fails to start counts as having one.
[[nodiscard]] std::optional<Driver> driver_with_gpu();

/// CUDA_VISIBLE_DEVICES, if it is set.
[[nodiscard]] std::optional<std::string> chosen_gpus();

/// Spells a version as in "13.2".
[[nodiscard]] std::string version_text(int cuda_version);

} // namespace dt::offload::cuda
