#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace dt::examples {

/// Bounds the bytes that threads hold at one time. A request that exceeds the bound by itself runs alone.
class ByteLimit {
 public:
  class Hold {
   public:
    /// Waits until `bytes` more stay within `most`.
    Hold(ByteLimit& limit, std::int64_t bytes, std::int64_t most) : limit_(limit), bytes_(bytes) {
      std::unique_lock lock(limit.mutex_);
      limit.released_.wait(lock, [&] { return limit.held_ == 0 || limit.held_ + bytes <= most; });
      limit.held_ += bytes;
    }
    ~Hold() {
      const std::scoped_lock lock(limit_.mutex_);
      limit_.held_ -= bytes_;
      limit_.released_.notify_all();
    }
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;

   private:
    ByteLimit& limit_;
    std::int64_t bytes_;
  };

 private:
  std::mutex mutex_;
  std::condition_variable released_;
  std::int64_t held_ = 0;
};

} // namespace dt::examples
