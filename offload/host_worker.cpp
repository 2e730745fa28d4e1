#include "offload/host_worker.h"

#include <utility>

namespace dt::offload {

HostWorker::~HostWorker() {
  std::unique_lock lock(mutex_);
  job_finished_.wait(lock, [&] { return finished_ == posted_; });
}

HostWorker::Job HostWorker::post(std::function<void()> work) {
  const std::scoped_lock lock(mutex_);
  thread_.submit([this, job = std::move(work), posted_at = clock_.now()]() mutable { run(job, posted_at); });
  return ++posted_;
}

HostWorker::Job HostWorker::last_posted() {
  const std::scoped_lock lock(mutex_);
  return posted_;
}

void HostWorker::finish(Job job) {
  std::unique_lock lock(mutex_);
  job_finished_.wait(lock, [&] { return finished_ >= job; });
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  if (finished_ - job < end_times_.size()) {
    clock_.reach(end_times_.at(job % end_times_.size()));
  }
}

void HostWorker::run(std::function<void()>& work, double posted_at) {
  std::exception_ptr failure = failure_; // Only this thread writes it.
  try {
    if (!failure) {
      clock_.reach(posted_at);
      work();
    }
  } catch (...) {
    failure = std::current_exception();
  }
  work = nullptr; // What it captured is freed before anyone hears that it is done.
  const std::scoped_lock lock(mutex_);
  failure_ = failure;
  end_times_.at(++finished_ % end_times_.size()) = clock_.now();
  job_finished_.notify_all();
}

} // namespace dt::offload
