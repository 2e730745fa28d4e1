#pragma once

#include <dt/engine.h>

#include <cstdint>
#include <string>
#include <vector>

namespace dt::testing {

inline constexpr std::int64_t kKiB = 1 << 10;
inline constexpr std::int64_t kMiB = 1 << 20;

/// The simulated device, or CUDA where DT_TEST_DEVICE=cuda. The two cannot share a process.
[[nodiscard]] DeviceKind accelerator();

[[nodiscard]] int rank();
[[nodiscard]] int ranks();

/// Stage 3 with both offloads on the accelerator, with buckets so small and no cache, so that test models are paged.
[[nodiscard]] Config paging_config();

/// Every stage and offload, on the given device.
[[nodiscard]] std::vector<Config> placements(DeviceKind device);

[[nodiscard]] std::string describe(const Config& config);

/// Normal values on the CPU that depend on the seed alone.
[[nodiscard]] at::Tensor seeded(at::IntArrayRef shape, std::int64_t seed);

[[nodiscard]] double largest_difference(const at::Tensor& left, const at::Tensor& right);

/// What tensors hold, as the device's allocator counts it.
[[nodiscard]] std::int64_t device_bytes(at::Device device);
/// Anonymous and shared memory, as the kernel counts it: each page is divided among the processes that map it.
[[nodiscard]] std::int64_t host_bytes();

} // namespace dt::testing
