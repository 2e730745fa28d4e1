#include "offload/host_worker.h"

#include <utility>

namespace dt::offload {

HostWorker::HostWorker(const HostClock& clock) : clock_(clock), thread_([this] { loop(); }) {}

HostWorker::~HostWorker() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

HostWorker::Job HostWorker::post(std::function<void()> work) {
  const std::scoped_lock lock(mutex_);
  queue_.emplace_back([this, job = std::move(work), posted_at = clock_.now()] {
    clock_.reach(posted_at);
    job();
  });
  changed_.notify_all();
  return ++posted_;
}

HostWorker::Job HostWorker::last_posted() {
  const std::scoped_lock lock(mutex_);
  return posted_;
}

void HostWorker::finish(Job job) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return finished_ >= job; });
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  if (finished_ - job < end_times_.size()) {
    clock_.reach(end_times_.at(job % end_times_.size()));
  }
}

void HostWorker::loop() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) {
      return;
    }
    std::function<void()> work = std::move(queue_.front());
    queue_.pop_front();
    std::exception_ptr failure = failure_;
    lock.unlock();
    try {
      if (!failure) {
        work();
      }
    } catch (...) {
      failure = std::current_exception();
    }
    work = nullptr; // What it captured is freed before anyone hears that it is done.
    lock.lock();
    failure_ = failure;
    end_times_.at(++finished_ % end_times_.size()) = clock_.now();
    changed_.notify_all();
  }
}

} // namespace dt::offload
