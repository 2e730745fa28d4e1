#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace dt::sim {

/// The rates of a GPU and its host, per second. The defaults are an A100 80 GB; docs/benchmarks.md says what kind of
/// figure each is.
struct Profile {
  std::string name = "a100-80gb";
  /// Bytes of device memory that the GPU is sold with.
  std::int64_t capacity = std::int64_t{80} << 30;
  /// The compute capability is its major number times 10, plus its minor.
  int compute_capability = 80;
  int multiprocessors = 108;
  /// Matrix products in fp16 and bf16, summed in fp32.
  double half_flops = 312e12;
  /// Matrix products in fp32, and in bf16 before compute capability 80.
  double float_flops = 19.5e12;
  double memory_bytes = 2039e9;
  double upload_bytes = 25e9;
  double download_bytes = 25e9;
  /// What the host spends to enqueue one kernel or copy.
  double launch_seconds = 5e-6;
  /// Packing pageable host memory into pinned memory.
  double staging_bytes = 10e9;
  /// Parameters that the host optimizer updates.
  double host_update_elements = 1.5e9;
  double disk_bytes = 3e9;
  /// What enters a machine from the others, for all of its GPUs together. As much can leave meanwhile.
  double network_bytes = 10e9;
};

[[nodiscard]] const std::vector<Profile>& profiles();

/// Throws std::invalid_argument, with the known names, for any other name.
[[nodiscard]] const Profile& profile_named(std::string_view name);

/// The profile whose rates are likeliest for a GPU of that kind and budget. A capability of 0 is not known.
[[nodiscard]] const Profile& nearest_profile(int compute_capability, std::int64_t bytes);

} // namespace dt::sim
