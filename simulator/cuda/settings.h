#pragma once

#include <cstddef>
#include <string>

/// A stand-in for NVIDIA's libraries, on which LibTorch's own CUDA back end runs without a GPU. It computes nothing.
/// docs/contributing.md describes it.
namespace dt::stand_in {

inline constexpr std::size_t kMiB = std::size_t{1} << 20;
inline constexpr int kMostCards = 16;

/// Each field comes from a variable that starts with CUDA_STAND_IN_.
struct Settings {
  int cards;
  /// The compute capability is its major number times 10, plus its minor.
  int capability;
  /// The newest CUDA that the driver supports, as 1000 * major + 10 * minor.
  int driver;
  std::size_t memory_bytes;
  /// What each process's context takes of a GPU.
  std::size_t context_bytes;
  /// The most host memory that a process may pin.
  std::size_t pinned_bytes;
  /// What cuDNN's first choice for a convolution wants as its workspace.
  std::size_t workspace_bytes;
  /// Copies of up to this size really move their bytes. See Note [Values].
  std::size_t value_bytes;
  bool virtual_memory;
  /// A GPU gives out more memory than it has, so that a dry run can learn how much would do.
  bool overcommit;
  bool thin_host;
  std::string log;
};

/// Ends the process with status 2 if a variable is no whole number.
[[nodiscard]] const Settings& settings();

} // namespace dt::stand_in
