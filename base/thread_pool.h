#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>

namespace dt {

/// Threads that begin jobs in the order of their submission, and sleep between them. OpenMP's threads would spin, on
/// cores that the next forward pass is using. Any thread may call it.
///
/// Destroying the pool waits for the jobs that have begun, and drops the rest.
class ThreadPool {
 public:
  /// Each thread calls `set_up` with its index before it takes a job.
  explicit ThreadPool(int threads, const std::function<void(int)>& set_up = nullptr);

  /// The future gives the job's result, or throws its exception.
  template <typename Job>
  auto submit(Job job) {
    std::packaged_task<std::invoke_result_t<Job>()> task(std::move(job));
    auto result = task.get_future();
    enqueue(std::packaged_task<void()>(std::move(task)));
    return result;
  }

  /// Calls `task`, which must not throw, for each index below `count`. The caller takes part, so this works in a pool
  /// of no threads too.
  void for_each(std::int64_t count, const std::function<void(std::int64_t)>& task);

 private:
  void enqueue(std::packaged_task<void()> job);
  void serve(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any job_added_;
  std::deque<std::packaged_task<void()>> jobs_; // The mutex guards it.
  std::vector<std::jthread> threads_;           // They come last, so that they are joined while the rest still exists.
};

} // namespace dt
