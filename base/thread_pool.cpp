#include "base/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <memory>

namespace dt {

ThreadPool::ThreadPool(int threads, const std::function<void(int)>& set_up) {
  for (int index = 0; index < threads; ++index) {
    threads_.emplace_back([this, set_up, index](const std::stop_token& stop) {
      if (set_up) {
        set_up(index);
      }
      serve(stop);
    });
  }
}

void ThreadPool::for_each(std::int64_t count, const std::function<void(std::int64_t)>& task) {
  struct Progress {
    std::atomic<std::int64_t> next = 0;
    std::atomic<std::int64_t> done = 0;
    std::promise<void> finished;
  };
  // The caller waits for the indices and not for the threads. One that wakes late finds no index left, so it delays
  // nobody and never touches `task`.
  const auto progress = std::make_shared<Progress>();
  const std::future<void> finished = progress->finished.get_future();
  const auto drain = [progress, count, &task] {
    for (std::int64_t index = progress->next++; index < count; index = progress->next++) {
      task(index);
      if (++progress->done == count) {
        progress->finished.set_value();
      }
    }
  };
  for (std::int64_t helper = 0; helper < std::min(std::ssize(threads_), count - 1); ++helper) {
    enqueue(std::packaged_task<void()>(drain));
  }
  drain();
  if (count > 0) {
    finished.wait();
  }
}

void ThreadPool::enqueue(std::packaged_task<void()> job) {
  std::unique_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  lock.unlock();
  job_added_.notify_one();
}

void ThreadPool::serve(const std::stop_token& stop) {
  while (true) {
    std::unique_lock lock(mutex_);
    if (!job_added_.wait(lock, stop, [this] { return !jobs_.empty(); }) || stop.stop_requested()) {
      return;
    }
    std::packaged_task<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
  }
}

} // namespace dt
