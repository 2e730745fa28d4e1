#pragma once

#include <cstdint>
#include <map>
#include <thread>

/// Modelled time, in seconds. It judges a schedule; it does not predict a GPU's speed.
///
/// Every host thread has a clock, which starts at zero and never goes back. Launching and waiting move the calling
/// thread's clock alone. Whatever runs inside backward() uses the clock of the thread that first called install(), so
/// autograd's device thread starts from that thread's time and hands its own back. Any other hand-over between threads
/// is the caller's to model: send host_time() with the work, and advance_host_time() on receipt.
///
/// Before install(), every function here does nothing and reports zero.
namespace dt::sim {

[[nodiscard]] double host_time();
/// Does nothing if this thread is already past that time.
void advance_host_time(double time);

void spend_host_time(double seconds);
/// Each spends this thread's time at the profile's rate.
void spend_host_update(std::int64_t elements);
void spend_staging(std::int64_t bytes);
void spend_disk(std::int64_t bytes);

/// Enqueues work on the current stream that takes this long and touches nothing, such as a collective's time on the
/// wire.
void occupy_stream(double seconds);

/// Totals since install() or reset_counters().
struct Counters {
  std::int64_t kernels = 0;
  std::int64_t uploaded_bytes = 0;
  std::int64_t downloaded_bytes = 0;
  /// Copies over the link whose host side was not pinned.
  std::int64_t pageable_copies = 0;
  std::int64_t device_allocations = 0;
  std::int64_t pinned_allocations = 0;
  std::int64_t registrations = 0;
  /// Synchronisations, blocking copies and item() calls, whether or not the device was still busy. Those inside
  /// backward() count for the thread whose clock it uses.
  std::map<std::thread::id, std::int64_t> host_waits;
  /// Streams are keyed by c10::Stream::id().
  std::map<std::int64_t, double> busy_seconds;
};

[[nodiscard]] Counters counters();
void reset_counters();

} // namespace dt::sim
