#include "offload/io_pool.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace dt::offload {
namespace {

constexpr int kThreads = 8;
constexpr std::int64_t kSmallestPiece = 4 * kDiskBlock;
constexpr std::int64_t kLargestPiece = std::int64_t{2} << 20;

thread_local int io_thread_index = 0;

} // namespace

IoPool::IoPool(Memory& memory, std::int64_t usual_bytes)
    : piece_bytes_(static_cast<std::int64_t>(std::bit_floor(
          static_cast<std::uint64_t>(std::clamp(usual_bytes / (2 * kThreads), kSmallestPiece, kLargestPiece))))),
      buffers_(memory.on_host(Purpose::DiskBuffers, kThreads * (piece_bytes_ + kDiskBlock), at::kByte, Pinned::No)),
      threads_(kThreads, [](int index) { io_thread_index = index; }) {}

void IoPool::run(std::vector<Piece> pieces) {
  std::vector<std::future<void>> ends;
  ends.reserve(pieces.size());
  for (Piece& piece : pieces) {
    ends.push_back(threads_.submit([this, work = std::move(piece)] {
      work(static_cast<std::byte*>(buffers_.data_ptr()) + (io_thread_index * (piece_bytes_ + kDiskBlock)));
    }));
  }
  std::ranges::for_each(ends, &std::future<void>::wait);
  std::ranges::for_each(ends, &std::future<void>::get);
}

} // namespace dt::offload
