#include "offload/io_pool.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace dt::offload {
namespace {

constexpr int kThreads = 8;
constexpr std::int64_t kSmallestPiece = 4 * kDiskBlock;
constexpr std::int64_t kLargestPiece = std::int64_t{2} << 20;

} // namespace

IoPool::IoPool(Memory& memory, std::int64_t usual_bytes)
    : piece_bytes_(static_cast<std::int64_t>(std::bit_floor(
          static_cast<std::uint64_t>(std::clamp(usual_bytes / (2 * kThreads), kSmallestPiece, kLargestPiece))))) {
  const std::int64_t each = piece_bytes_ + kDiskBlock;
  buffers_ = memory.on_host("disk buffers", kThreads * each, at::kByte, Pinned::No);
  for (int index = 0; index < kThreads && !memory.hollow(); ++index) {
    threads_.emplace_back(&IoPool::loop, this, static_cast<std::byte*>(buffers_.data_ptr()) + (index * each));
  }
}

IoPool::~IoPool() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) {
    thread.join();
  }
}

void IoPool::run(std::vector<Piece> pieces) {
  std::vector<std::future<void>> ends;
  {
    const std::scoped_lock lock(mutex_);
    for (Piece& piece : pieces) {
      ends.push_back(queue_.emplace_back(std::move(piece)).get_future());
      changed_.notify_one();
    }
  }
  std::ranges::for_each(ends, &std::future<void>::wait);
  std::ranges::for_each(ends, &std::future<void>::get);
}

void IoPool::loop(std::byte* buffer) {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) {
      return;
    }
    auto piece = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    piece(buffer);
  }
}

} // namespace dt::offload
