#pragma once

#include <algorithm>
#include <cstdint>

namespace dt::offload {

/// Tensors start, and shards are cut, at multiples of this many elements, since cuBLAS picks its kernels by alignment.
inline constexpr std::int64_t kAlignment = 256;

[[nodiscard]] constexpr std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

/// Consecutive elements of a flat tensor.
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
  [[nodiscard]] bool empty() const { return end <= begin; }
  [[nodiscard]] Range intersect(const Range& other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  /// The same elements, counted from the start of `outer`.
  [[nodiscard]] Range within(const Range& outer) const { return {begin - outer.begin, end - outer.begin}; }
  bool operator==(const Range&) const = default;
};

} // namespace dt::offload
