#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

#include "simulator/profile.h"

/// The simulated GPU as a Python script sees it: LibTorch's own CUDA back end on the stand-in of cuda/, with a hook on
/// its operators that computes their values by the CPU's kernels.
namespace dt::sim {

/// In a dry run only tensors up to this size have values. It is the most that LibTorch's allocator serves from its pool
/// of small blocks, so the other pool is never written, and reads as zeros.
inline constexpr std::size_t kSmallTensorBytes = std::size_t{1} << 20;

/// Returns the size up to which CUDA tensors get values here. It is 0 on a real GPU, and on the bare stand-in.
[[nodiscard]] inline std::size_t cuda_value_bytes() {
  static auto* const ask = reinterpret_cast<std::size_t (*)()>(::dlsym(RTLD_DEFAULT, "dt_stand_in_value_bytes"));
  return ask != nullptr ? ask() : 0;
}

/// Hooks those of CUDA's operators that have been registered since the last call. No operator may be running.
void hook_cuda_operators(const Profile& profile);

/// The work that has been issued so far.
struct CudaLoad {
  std::int64_t kernels = 0;
  /// These are modelled on the profile.
  double kernel_seconds = 0;
  std::int64_t uploaded_bytes = 0;
  std::int64_t downloaded_bytes = 0;
};
[[nodiscard]] CudaLoad cuda_load();

/// Waits, in modelled time, for the current stream, and returns that time. Unlike the load, it holds what the streams
/// have lost in waiting for each other.
double cuda_seconds();

} // namespace dt::sim
