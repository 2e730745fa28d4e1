#pragma once

#include <stdexcept>
#include <string>

namespace dt {

/// A flag, file or argument that the user must change. The message names the cause and the remedy.
///
/// Running out of device or host memory is reported as LibTorch reports it, by c10::OutOfMemoryError.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Optimizer::step has skipped so many steps in a row that going on is useless. It is thrown on all ranks, and the
/// weights are those of the last step that was finite.
class NonFiniteGradient : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The program ends in good order, before its work is done, because a signal asked it to. dt::run prints the message as
/// it stands, and returns 128 plus the signal's number.
class Interrupted : public std::runtime_error {
 public:
  Interrupted(int signal, const std::string& message) : std::runtime_error(message), signal_(signal) {}

  [[nodiscard]] int signal() const { return signal_; }

 private:
  int signal_;
};

} // namespace dt
