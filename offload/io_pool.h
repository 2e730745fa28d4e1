#pragma once

#include <ATen/core/Tensor.h>

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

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

/// Threads that keep several requests with the disk at once, which a solid-state drive needs to reach its rate. Threads
/// and not io_uring, which Docker's default filter forbids.
class IoPool {
 public:
  /// Gets its thread's aligned buffer, which holds the blocks around any `piece_bytes()` of a file.
  using Piece = std::function<void(std::byte* buffer)>;

  /// `usual_bytes` is the size of a usual run(), which is to keep all threads busy.
  IoPool(Memory& memory, std::int64_t usual_bytes);
  ~IoPool();
  IoPool(const IoPool&) = delete;
  IoPool& operator=(const IoPool&) = delete;

  /// A power of two, and whole blocks.
  [[nodiscard]] std::int64_t piece_bytes() const { return piece_bytes_; }

  /// Returns, or throws the first failure, once all have ended. Any thread may call it, but not on a hollow device.
  void run(std::vector<Piece> pieces);

 private:
  void loop(std::byte* buffer);

  std::int64_t piece_bytes_;
  at::Tensor buffers_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::packaged_task<void(std::byte*)>> queue_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

} // namespace dt::offload
