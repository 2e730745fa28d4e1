#pragma once

#include "simulator/flights.h"
#include "simulator/memory.h"
#include "simulator/simulator.h"
#include "simulator/timeline.h"
#include "simulator/timing.h"

#include <c10/util/ArrayRef.h>

#include <atomic>
#include <mutex>

namespace dt::sim {

inline constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;

[[nodiscard]] inline c10::Device device() {
  return {kDeviceType, 0};
}

/// The calling thread's current stream.
[[nodiscard]] int& current_stream();

/// Device memory that a kernel reads or writes.
struct Use {
  Region region;
  bool writes = false;
};

/// How often one event or stream has been found unfinished by a thread that did nothing else in between.
struct Polls {
  const HostClock* thread = nullptr;
  std::uint64_t launches = 0;
  int failures = 0;
};

struct Event {
  Point point;
  Polls polls;
};

/// The state of the device, and the only place that locks it. Work is done when it is issued, on the issuing thread and
/// outside the lock; the machine then judges whether a GPU, doing it later, would have been sure of the same result.
class Machine {
 public:
  /// Waits for the device, zeroes the counters, and starts the peak afresh.
  void configure(const Options& options);
  [[nodiscard]] bool installed() const { return installed_; }
  [[nodiscard]] const Options& options() const { return options_; }

  /// Takes over `backing` if there is one. Throws c10::OutOfMemoryError past the capacity.
  [[nodiscard]] c10::DataPtr allocate(BlockKind kind, std::size_t bytes, c10::DataPtr backing = {});
  static void release(void* data);
  void record_stream(const void* data, int stream);
  [[nodiscard]] Usage usage();
  /// Device allocations that found no room.
  [[nodiscard]] std::int64_t refusals();
  void reset_peak();
  [[nodiscard]] std::int64_t take_largest_result() { return largest_result_.exchange(0); }

  [[nodiscard]] bool register_host(const Region& region);
  void unregister_host(Address begin);
  [[nodiscard]] bool is_pinned(const void* data);

  /// Throws unless each region lies within one live block of the device.
  void check_resident(const char* operation, c10::ArrayRef<Use> uses);
  void run_kernel(const char* operation, double seconds, c10::ArrayRef<Use> uses);
  /// Moves bytes over the link, on the current stream.
  void transfer(Lane lane, const Region& host, const Region& on_device, bool non_blocking);

  void record(Event& event, int stream);
  void wait(const Event& event, int stream);
  [[nodiscard]] bool query(Event& event);
  [[nodiscard]] bool query(int stream);
  void synchronize(const Event& event);
  void synchronize(int stream);
  void synchronize();
  [[nodiscard]] double seconds_between(const Event& start, const Event& end);

  [[nodiscard]] double host_time();
  /// Moves this thread's clock up to `time`, and then on by `seconds`.
  void advance_host(double time, double seconds);
  [[nodiscard]] Counters counters();
  void reset_counters();

  /// Races are collected, not thrown, while more logs have been opened than closed.
  void open_race_log();
  void close_race_log();
  [[nodiscard]] Races take_races();

  /// See on_shortage().
  std::atomic<bool (*)(std::int64_t)> relieve = nullptr;

 private:
  using Lock = std::unique_lock<std::mutex>;

  // These need mutex_.
  HostClock& host_clock();
  Stamp launch(Lane lane, double seconds);
  void touch(Block& block, const Access& access, Races& races);
  bool poll(Lock lock, const Point& point, Polls& polls);
  void block_host(Lock lock, const Point& point);
  void observe(Lock lock, const Point& point);

  void move_bytes(Lane lane, const Region& host, const Region& on_device, bool held_back, Races& races);
  void report(const Races& races);

  std::atomic<bool> installed_ = false;
  Options options_; // Changes only while no other thread uses the device.

  std::mutex flights_mutex_; // Held while bytes cross the link. Taken before mutex_.
  Flights flights_;

  std::mutex mutex_;
  Memory memory_;
  Timeline timeline_;
  std::array<Polls, kStreams> stream_polls_;
  HostClock main_clock_; // The thread that installed the device shares this clock with backward().
  Counters counters_;
  std::atomic<std::int64_t> largest_result_ = 0;
  std::int64_t refusals_ = 0;
  std::array<double, kStreams> busy_seconds_{};
  int race_logs_ = 0;
  Races races_;
};

/// LibTorch's registries are global, so the device is too.
[[nodiscard]] Machine& machine();

} // namespace dt::sim
