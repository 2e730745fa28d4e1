#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "base/thread_pool.h"
#include "offload/memory.h"

namespace dt::offload {

/// Direct I/O moves whole blocks of this size, from memory and file offsets that are multiples of it.
inline constexpr std::int64_t kDiskBlock = 4096;

[[nodiscard]] constexpr std::int64_t block_floor(std::int64_t bytes) {
  return bytes / kDiskBlock * kDiskBlock;
}
[[nodiscard]] constexpr std::int64_t block_ceiling(std::int64_t bytes) {
  return block_floor(bytes + kDiskBlock - 1);
}

/// Threads that keep several requests with the disk at once, which a solid-state drive needs to reach its rate. It uses
/// threads because Docker's default filter forbids io_uring.
class IoPool {
 public:
  /// A piece gets its thread's aligned buffer, which holds the blocks around any `piece_bytes()` of a file.
  using Piece = std::function<void(std::byte* buffer)>;

  /// `usual_bytes` is the size of a usual run(), which is to keep all threads busy.
  IoPool(Memory& memory, std::int64_t usual_bytes);

  /// The size of a piece is a power of two, and a whole number of blocks.
  [[nodiscard]] std::int64_t piece_bytes() const { return piece_bytes_; }

  /// Returns, or throws the first failure, once all have ended. Any thread may call it.
  void run(std::vector<Piece> pieces);

 private:
  std::int64_t piece_bytes_;
  at::Tensor buffers_;
  ThreadPool threads_;
};

} // namespace dt::offload
