#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <future>
#include <utility>

#include "base/thread_pool.h"

namespace dt::examples {

/// Makes LibTorch run the calling thread's operators on that thread alone. Otherwise each reader gets a team of its
/// own, and once OpenMP has more threads than cores, the training thread's team goes to sleep after every operator.
void run_operators_serially();

/// Computes `produce(0)` to `produce(count - 1)` on threads, a bounded way ahead of one consumer.
template <typename Item>
class ReadAhead {
 public:
  ReadAhead(std::size_t count, std::function<Item(std::size_t)> produce, int threads, std::size_t depth)
      : count_(count), produce_(std::move(produce)), threads_(threads, [](int) { run_operators_serially(); }) {
    for (std::size_t i = 0; i < depth; ++i) {
      request();
    }
  }

  /// Returns the next item in order, or throws the exception that producing it threw. Call it at most `count` times.
  [[nodiscard]] Item next() {
    auto result = std::move(results_.front());
    results_.pop_front();
    request();
    return result.get();
  }

 private:
  void request() {
    if (requested_ < count_) {
      results_.push_back(threads_.submit([this, index = requested_++] { return produce_(index); }));
    }
  }

  std::size_t count_;
  std::size_t requested_ = 0;
  std::function<Item(std::size_t)> produce_;
  std::deque<std::future<Item>> results_;
  ThreadPool threads_; // They come last, so that they are joined while the rest still exists.
};

} // namespace dt::examples
