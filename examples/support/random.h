#pragma once

#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

namespace dt::examples {

/// Gives a new seed that depends on both arguments: output `index` of the SplitMix64 generator that starts at `seed`.
[[nodiscard]] constexpr std::uint64_t derive_seed(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t bits = seed + ((index + 1) * 0x9e3779b97f4a7c15);
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

/// Draws numbers that are the same with every standard library, which those of <random>'s distributions are not.
class Random {
 public:
  explicit Random(std::uint64_t seed) : seed_(seed) {}

  [[nodiscard]] std::uint64_t bits() { return derive_seed(seed_, drawn_++); }
  [[nodiscard]] std::size_t below(std::size_t count) { return bits() % count; }
  [[nodiscard]] double uniform(double low = 0, double high = 1) {
    return low + ((high - low) * static_cast<double>(bits() >> 11) * 0x1p-53);
  }

  [[nodiscard]] std::vector<std::size_t> permutation(std::size_t count) {
    std::vector<std::size_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    for (std::size_t left = count; left > 1; --left) {
      std::swap(order[left - 1], order[below(left)]);
    }
    return order;
  }

 private:
  std::uint64_t seed_;
  std::uint64_t drawn_ = 0;
};

} // namespace dt::examples
