#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>

namespace dt::offload::cuda {

/// What dt adds to each of LibTorch's allocations on a GPU, beside Note [Memory gives way].
struct Allocations {
  /// Limits the bytes of tensors, whatever the allocator reserves around them.
  std::optional<std::int64_t> tensor_limit;
  /// Is called after each allocation.
  std::function<void()> observer;
  /// Counts those for which nothing gave way.
  std::atomic<std::int64_t> refusals = 0;
};

/// The first call takes over LibTorch's allocations, for the life of the process.
[[nodiscard]] Allocations& allocations();

} // namespace dt::offload::cuda
