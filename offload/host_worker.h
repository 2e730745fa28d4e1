#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>

#include "base/thread_pool.h"
#include "offload/backend.h"

namespace dt::offload {

/// A thread that runs jobs in order, so that work on the host overlaps the device's.
class HostWorker {
 public:
  /// Jobs count from 1; job 0 is always done.
  using Job = std::uint64_t;

  explicit HostWorker(const HostClock& clock) : clock_(clock) {}
  /// Finishes the jobs that are left.
  ~HostWorker();
  HostWorker(const HostWorker&) = delete;
  HostWorker& operator=(const HostWorker&) = delete;

  Job post(std::function<void()> work);
  [[nodiscard]] Job last_posted();
  /// Once a job has thrown, the rest are dropped and these throw its exception.
  void finish(Job job);
  void finish_all() { finish(last_posted()); }

 private:
  void run(std::function<void()>& work, double posted_at);

  const HostClock& clock_;
  std::mutex mutex_;
  std::condition_variable job_finished_;
  Job posted_ = 0;
  Job finished_ = 0;
  /// These are the times at which the latest jobs ended. An older one ended too long ago to delay anyone.
  std::array<double, 4096> end_times_{};
  std::exception_ptr failure_;
  ThreadPool thread_{1};
};

} // namespace dt::offload
