#pragma once

#include "simulator/vector_clock.h"

#include <array>
#include <deque>
#include <thread>

namespace dt::sim {

/// A place in a stream: what comes before it, and when the stream reaches it.
struct Point {
  VectorClock clock;
  double time = 0;
};

/// One host thread's modelled time.
struct HostClock {
  std::thread::id thread = std::this_thread::get_id();
  double time = 0;
  /// Counts its launches, which tells a thread that spins from one that looks now and then.
  std::uint64_t launches = 0;
};

/// One direction of the link, which carries one copy at a time.
class CopyEngine {
 public:
  /// Books the first free stretch at or after `earliest`, and returns its start. Threads whose clocks differ book out
  /// of order, so a copy may fill a gap before one that was booked earlier.
  double book(double earliest, double seconds);

 private:
  struct Gap {
    double begin;
    double end;
  };
  std::deque<Gap> gaps_; // In order.
  double free_from_ = 0;
};

enum class Lane : std::uint8_t { Kernel, Upload, Download };

/// The order and the modelled times of all streams. Not thread-safe.
class Timeline {
 public:
  /// Appends work that the host issues at `issued`.
  Stamp enqueue(int stream, Lane lane, double issued, double seconds);
  /// Marks the stream as an event that is recorded at `issued` would.
  Point mark(int stream, double issued);
  void wait(int stream, const Point& point, double issued);

  [[nodiscard]] const Point& end_of(int stream) const { return streams_[stream]; }
  [[nodiscard]] Point end_of_all() const;

  /// What any host thread has seen finish. Threads share it, since the simulator cannot see what they tell each other.
  [[nodiscard]] const VectorClock& finished() const { return finished_; }
  void finish(const Point& point) { finished_.join(point.clock); }

 private:
  std::array<Point, kStreams> streams_;
  VectorClock finished_;
  CopyEngine upload_;
  CopyEngine download_;
};

} // namespace dt::sim
