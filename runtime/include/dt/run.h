#pragma once

#include <functional>
#include <stdexcept>
#include <string>

namespace dt {

/// A failure with an exit status of its own, from 4 to 125, so that a job script can tell it from others.
class Failure : public std::runtime_error {
 public:
  Failure(int status, const std::string& message) : std::runtime_error(message), status_(status) {}

  [[nodiscard]] int status() const { return status_; }

 private:
  int status_;
};

/// Runs the body of `main` and returns its exit status: 0 done, 2 for an InputError, 3 for c10::OutOfMemoryError, a
/// Failure's own, 1 for any other exception, and 128 plus the signal for Interrupted. A failure or a stall on one rank
/// ends all ranks, and a message that several ranks share is printed once.
[[nodiscard]] int run(const std::function<void()>& body);

/// Says that this rank is working and has not stalled. Using a managed model and moving data to or from a disk say so
/// by themselves. Call it now and then, from any thread, in other work that may keep the other ranks waiting for longer
/// than Config::stall_timeout.
void report_progress() noexcept;

} // namespace dt
