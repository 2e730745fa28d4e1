#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace dt::runtime {

/// Which of a model's buckets, given by their sizes, stay in `room` bytes of host memory. Those that do not are spread
/// evenly among them, so that the disk works while the others are computed with. Those of size 0 stay.
[[nodiscard]] inline std::vector<bool> keep_evenly(std::span<const std::int64_t> sizes, std::int64_t room) {
  double total = 0;
  for (const std::int64_t size : sizes) {
    total += static_cast<double>(size);
  }
  std::vector<bool> keep;
  std::int64_t seen = 0;
  std::int64_t kept = 0;
  for (const std::int64_t size : sizes) {
    seen += size;
    const std::int64_t midway = kept + (size / 2);
    const bool due = static_cast<double>(midway) * total <= static_cast<double>(room) * static_cast<double>(seen);
    keep.push_back(size == 0 || (due && kept + size <= room));
    kept += keep.back() ? size : 0;
  }
  return keep;
}

} // namespace dt::runtime
