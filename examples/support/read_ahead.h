#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <stop_token>
#include <thread>
#include <utility>
#include <vector>

namespace dt::examples {

/// Makes LibTorch run the calling thread's operators on that thread alone. Otherwise each reader gets a team of its
/// own, and once OpenMP has more threads than cores, the training thread's team goes to sleep after every operator.
void run_operators_serially();

/// Computes `produce(0)` to `produce(count - 1)` on threads, a bounded way ahead of one consumer.
template <typename Item>
class ReadAhead {
 public:
  ReadAhead(std::size_t count, std::function<Item(std::size_t)> produce, int threads, std::size_t depth)
      : count_(count), produce_(std::move(produce)) {
    for (std::size_t i = 0; i < depth; ++i) {
      request();
    }
    for (int i = 0; i < threads; ++i) {
      workers_.emplace_back([this](const std::stop_token& stop) { work(stop); });
    }
  }

  /// The next item in order, or the exception that producing it threw. Call it at most `count` times.
  [[nodiscard]] Item next() {
    auto result = std::move(results_.front());
    results_.pop_front();
    request();
    return result.get();
  }

 private:
  void request() {
    if (requested_ == count_) {
      return;
    }
    std::packaged_task<Item()> job([this, index = requested_++] { return produce_(index); });
    results_.push_back(job.get_future());
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
    job_added_.notify_one();
  }

  void work(const std::stop_token& stop) {
    run_operators_serially();
    std::unique_lock lock(mutex_);
    while (job_added_.wait(lock, stop, [this] { return !jobs_.empty(); }) && !stop.stop_requested()) {
      auto job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job();
      lock.lock();
    }
  }

  std::size_t count_;
  std::size_t requested_ = 0;
  std::function<Item(std::size_t)> produce_;
  std::deque<std::future<Item>> results_;
  std::mutex mutex_;
  std::condition_variable_any job_added_;
  std::deque<std::packaged_task<Item()>> jobs_; // Guarded by mutex_.
  std::vector<std::jthread> workers_;           // Last, so that they are joined before the rest goes.
};

} // namespace dt::examples
