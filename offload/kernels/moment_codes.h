#pragma once

#include <bit>
#include <cstdint>

// Note [8-bit moments]
// Checkpoints hold these codes, so their meaning never changes. A block of 256 elements has one fp32 scale for each
// moment, its largest magnitude. A code is an fp32 number cut to three bits of mantissa, so that eight codes span a
// factor of two and both directions are shifts. With F(n) for the fp32 number whose bits are n << 20:
//
//   exp_avg_sq = scale * F(761 + code)                           code is 0 to 255; 255 is 1, and 0 is 1.125 / 2^32
//   exp_avg    = scale * sign(code) * (F(889 + |code|) - F(889))  code is -127 to 127; F(889) is 1.125 / 2^16
//
// The second moment has no code for zero: an entry below the range is raised, which can only shorten its step. The
// first has, so that a weight without gradients stays where it is. Zeroed memory is zero for both, by its scale.
//
// Rounding is stochastic, and so unbiased. Rounding to nearest would never follow a moment that moves by less than half
// a code in a step, as the second always does.

namespace dt::offload::codes {

inline constexpr std::int64_t kBlock = 256;
/// The bits of an fp32 number that a code drops, and those that a bf16 weight drops.
inline constexpr int kDroppedBits = 20;
inline constexpr int kDroppedWeightBits = 16;
inline constexpr std::int32_t kSquareBase = 761;
inline constexpr std::int32_t kMeanBase = 889;
inline constexpr auto kLeastSquare = std::bit_cast<float>(kSquareBase << kDroppedBits);
inline constexpr auto kMeanOffset = std::bit_cast<float>(kMeanBase << kDroppedBits);
/// New scales are kept between these, so that neither a reciprocal nor a decoded moment is subnormal or infinite.
inline constexpr float kLeastScale = 0x1p-90F;
inline constexpr float kLargestScale = 0x1p126F;

enum class Rounded : std::uint8_t { Mean, Square, Weight };

/// The noise that is added to the dropped bits of element `i` of a parameter: the top bits of `slope * i + offset`,
/// modulo 2^32. Both are hashed anew for each step, so each draw is uniform, any two are uncorrelated, and nothing
/// depends on where the element lies in a bucket or on what was drawn before.
struct Noise {
  constexpr Noise(Rounded rounded, std::int64_t step) {
    // This is the mixing function of SplitMix64.
    std::uint64_t x = ((static_cast<std::uint64_t>(step) * 3) + static_cast<int>(rounded)) * 0x9E3779B97F4A7C15U;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9U;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBU;
    x ^= x >> 31;
    slope = static_cast<std::uint32_t>(x >> 32);
    offset = static_cast<std::uint32_t>(x);
  }

  std::uint32_t slope = 0;
  std::uint32_t offset = 0;
};

} // namespace dt::offload::codes
