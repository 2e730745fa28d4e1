#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace dt::examples {

/// This is standard output, on the one rank that speaks for all.
class Console {
 public:
  explicit Console(int rank);
  ~Console();
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;

  void say(std::string_view line);

 private:
  friend class Progress;
  void show_status(std::string_view line, bool final);

  bool speaks_;
  bool terminal_;
  bool status_shown_ = false;
};

/// This is a bar with speed and time left. On a terminal it is redrawn in place; in a log it is a line every few
/// seconds.
class Progress {
 public:
  /// `done_before` is what an earlier process did; it does not count towards the speed.
  Progress(Console& console, std::string label, std::int64_t total, std::string unit, std::int64_t done_before = 0);

  /// `details` stand between the count and the speed.
  void update(std::int64_t done, std::string_view details = {});

 private:
  using Clock = std::chrono::steady_clock;

  Console& console_;
  std::string label_;
  std::int64_t total_;
  std::string unit_;
  std::int64_t done_before_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_ = start_;
};

} // namespace dt::examples
