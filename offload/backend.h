#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace dt::offload {

/// Time on the host, in seconds. A modelled clock is one for each thread and moves only when told; a real one needs
/// no telling.
struct HostClock {
  std::function<double()> now = [] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  };
  /// This thread has waited for something that another finished at that time.
  std::function<void(double)> reach = [](double) {};
  /// This thread has read and written that many bytes of host memory.
  std::function<void(std::int64_t)> spend = [](std::int64_t) {};
  /// This thread has moved that many bytes to or from the disk.
  std::function<void(std::int64_t)> spend_disk = [](std::int64_t) {};
  /// This thread has packed that many bytes into pinned memory.
  std::function<void(std::int64_t)> spend_staging = [](std::int64_t) {};
};

/// The little about a device that LibTorch's device-generic API does not cover.
struct Backend {
  c10::Device device = c10::kCPU;
  /// Bytes that this rank may hold on the device, where there is a limit.
  std::optional<std::int64_t> budget;
  /// Makes a range of host memory fit for asynchronous copies. Returns false if that is refused.
  std::function<bool(void*, std::size_t)> pin = [](void*, std::size_t) { return true; };
  std::function<void(void*)> unpin = [](void*) {};
  /// Undoes what opening the device did to the process.
  std::function<void()> close = [] {};
  HostClock clock;
  /// Tensors have shapes but no values, as in a rehearsal. Memory is counted and device work is issued as ever, but no
  /// byte of a home is touched, and no file is read or written.
  bool hollow = false;
  /// Major * 10 + minor; 0 for the CPU.
  int compute_capability = 0;
};

struct BackendRequest {
  std::optional<std::int64_t> budget;
  int local_rank = 0;
  int local_size = 1;
  /// For the simulated device: the name of its profile, if any, and whether it is to be hollow.
  std::string card;
  bool hollow = false;
};

[[nodiscard]] Backend open_cpu(const BackendRequest& request);
[[nodiscard]] Backend open_simulator(const BackendRequest& request);

struct CudaObstacle {
  std::string reason;
  /// The machine has a driver, so its user expects CUDA.
  bool surprising = false;
};

/// Why CUDA cannot be used, or nothing if it can.
[[nodiscard]] std::optional<CudaObstacle> cuda_unavailable();
/// Takes one GPU for each local rank; where there are too few, ranks share them and their free memory.
[[nodiscard]] Backend open_cuda(const BackendRequest& request);

} // namespace dt::offload
