#pragma once

#include <driver_types.h>

#include <cstddef>
#include <cstdint>
#include <string>

namespace dt::stand_in {

enum class Count : std::uint8_t {
  Kernels,
  Products,
  CudnnCalls,
  Collectives,
  UploadedBytes,
  DownloadedBytes,
  PageableBytes,
  HostWaits,
  /// Calls of cudaMalloc that succeeded.
  Mallocs,
  /// Calls of cuMemMap.
  Maps,
  /// This counts the allocations of either kind for which the GPU had no room.
  FailedAllocations,
  /// How often LibTorch's allocator ran out, even if its caller went on.
  OutOfMemoryErrors,
  FailedPins,
  /// The most that the process held on its GPUs, without contexts.
  PeakDeviceBytes,
  PeakPinnedBytes,
  LargestWorkspaceBytes,
};

void count(Count what, std::size_t amount = 1);
void count_peak(Count what, std::size_t value);

/// Appends one JSON object to the log. `fields` are its other members, each after a comma.
void log_event(const char* event, const std::string& fields);
void log_counts();
/// Logs a call that is its caller's mistake.
void log_refusal(const char* call, const char* reason);

/// Makes `error` the calling thread's last error, and returns it.
cudaError_t fail(cudaError_t error);
/// Logs a refusal, and then fails.
cudaError_t refuse(cudaError_t error, const char* call, const char* reason);
[[nodiscard]] cudaError_t& last_error();

} // namespace dt::stand_in
