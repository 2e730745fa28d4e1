#pragma once

#include "simulator/profile.h"

#include <c10/core/Device.h>

#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

/// A simulated accelerator behind LibTorch's device-generic API: memory of a stated size, streams, events and pinned
/// memory. It computes for real, refuses what CUDA refuses, and detects races between streams.
namespace dt::sim {

struct Options {
  /// Bytes of device memory.
  std::int64_t capacity = std::int64_t{80} << 30;
  /// Bytes of host memory that may be pinned at once, allocated and registered together.
  std::int64_t pinned_capacity = std::numeric_limits<std::int64_t>::max();
  /// The GPU whose time is modelled; see simulator/timing.h.
  Profile profile;
  /// Follows shapes, memory and time, but does no arithmetic and touches no memory, except for single numbers.
  bool shapes_only = false;
};

/// Registers the device, or gives the registered one new options. The first call must precede the process's first
/// backward(), and hides every GPU from the process and its children. A later call waits for the device, and needs
/// every other thread to be clear of it.
c10::Device install(const Options& options = {});
/// Returns the options of the last install(), or the defaults.
[[nodiscard]] Options options();

/// Where the device has no room for that many bytes, `relieve` is called until it has, or until that returns false.
void on_shortage(bool (*relieve)(std::int64_t bytes));

/// The most bytes that one kernel has written to one tensor since the last call.
[[nodiscard]] std::int64_t take_largest_result();

/// As cudaHostRegister: copies to and from this range may be asynchronous. Returns false if pinning is refused.
[[nodiscard]] bool register_host_memory(void* data, std::size_t bytes);
/// It is a race if the host has not waited for every copy that uses the range.
void unregister_host_memory(void* data);

/// A race makes the operation that meets it throw. While a RaceLog lives, races are collected instead.
class RaceLog {
 public:
  RaceLog();
  ~RaceLog();
  RaceLog(const RaceLog&) = delete;
  RaceLog& operator=(const RaceLog&) = delete;

  /// Returns those seen since the last call.
  [[nodiscard]] std::vector<std::string> take();
};

} // namespace dt::sim
