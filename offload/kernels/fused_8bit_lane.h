// What one thread of a GPU does in the fused 8-bit update. nvcc and the host's compiler both compile it, neither may
// fuse a multiplication and an addition by itself, and the operations are those of adamw-inl.h in the same order. So
// all three give the same bits.

#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "offload/kernels/fused_8bit.h"

#ifdef __CUDACC__
#define DT_LANE __device__ __forceinline__
#else
#include <c10/util/Half.h>
#define DT_LANE inline
#endif

namespace dt::offload::fused {

/// The lanes of a warp share a block, and each takes a run of consecutive elements.
inline constexpr int kWarp = 32;
inline constexpr int kPerLane = codes::kBlock / kWarp;

/// A lane's elements of one array. The alignment lets a GPU move them with one or two instructions.
template <typename T>
struct alignas(sizeof(T) == 1 ? kPerLane : kAlignment) Pack : std::array<T, kPerLane> {};

/// The largest magnitudes of both moments, among a lane's elements or a block's.
struct Largest {
  float mean = 0;
  float square = 0;
};

/// The result does not depend on the order of the operands, even beside a NaN, so all lanes arrive at the same.
DT_LANE Largest larger(Largest one, Largest other) {
  return {fmaxf(one.mean, other.mean), fmaxf(one.square, other.square)};
}

DT_LANE float from_fp16(std::uint16_t bits) {
#ifdef __CUDACC__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  return c10::Half(bits, c10::Half::from_bits());
#endif
}

DT_LANE std::uint16_t to_fp16(float value) {
#ifdef __CUDACC__
  std::uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  return c10::Half(value).x;
#endif
}

/// Adds to the bits that bf16 drops, and drops them. All NaNs become one first, since a payload could carry over.
DT_LANE std::uint16_t to_bf16(float value, std::uint32_t addend) {
  constexpr std::uint32_t kQuietNan = 0x7FC00000;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
  return static_cast<std::uint16_t>(((is_nan ? kQuietNan : bits) + addend) >> codes::kDroppedWeightBits);
}

DT_LANE float value_of(std::int32_t code, std::int32_t base) {
  return std::bit_cast<float>((code + base) << codes::kDroppedBits);
}

DT_LANE std::int32_t code_of(float value, std::int32_t base, std::uint32_t noise) {
  return static_cast<std::int32_t>((std::bit_cast<std::uint32_t>(fminf(value, 1)) + noise) >> codes::kDroppedBits) -
         base;
}

/// A lane touches only its own elements, and its block's scales. It calls step(), and once all lanes of the block have,
/// encode().
class Lane {
 public:
  Lane() = default;
  DT_LANE Lane(const Job& job, std::int64_t block, int lane)
      : block_(block),
        pack_((block * kWarp) + lane),
        first_((static_cast<std::uint32_t>(job.block_indices[block]) * std::uint32_t{codes::kBlock}) +
               static_cast<std::uint32_t>(lane * kPerLane)) {}

  /// Updates the weights by the new moments, which the lane keeps in fp32 until the block's scales are known.
  DT_LANE Largest step(const Job& job) {
    const AdamWFactors& factors = job.factors;
    const Pack<std::int8_t> mean_codes = own<std::int8_t>(job.exp_avg);
    const Pack<std::uint8_t> square_codes = own<std::uint8_t>(job.exp_avg_sq);
    const float mean_factor = factors.beta1 * job.exp_avg_scale[block_];
    const float square_factor = factors.beta2 * job.exp_avg_sq_scale[block_];
    const Pack<float> gradients = load(job.gradient);
    Pack<float> masters = load(job.weights);
    Largest largest;
    for (int i = 0; i < kPerLane; ++i) {
      const bool is_negative = mean_codes[i] < 0;
      const float size = value_of(is_negative ? -mean_codes[i] : mean_codes[i], codes::kMeanBase) - codes::kMeanOffset;
      const float gradient = gradients[i] * factors.gradient_factor;
      means_[i] = fmaf(factors.gain1, gradient, (is_negative ? -size : size) * mean_factor);
      squares_[i] =
          fmaf(factors.gain2 * gradient, gradient, value_of(square_codes[i], codes::kSquareBase) * square_factor);
      const float denominator = fmaf(sqrtf(squares_[i]), factors.root_correction, factors.eps);
      masters[i] = fmaf(-factors.step_size, means_[i] / denominator, masters[i] * factors.decay);
      largest = larger(largest, {fabsf(means_[i]), squares_[i]});
    }
    store_weights(job, masters);
    return largest;
  }

  /// The block's first lane also stores the scales.
  DT_LANE void encode(const Job& job, Largest of_block) const {
    const float mean_scale = fminf(fmaxf(of_block.mean, codes::kLeastScale), codes::kLargestScale);
    const float square_scale = fminf(fmaxf(of_block.square, codes::kLeastScale), codes::kLargestScale);
    const float per_mean = 1 / mean_scale;
    const float per_square = 1 / square_scale;
    Pack<std::int8_t> mean_codes;
    Pack<std::uint8_t> square_codes;
    for (int i = 0; i < kPerLane; ++i) {
      const std::int32_t size = code_of(fabsf(means_[i] * per_mean) + codes::kMeanOffset, codes::kMeanBase,
                                        draw(job.mean_noise, i, codes::kDroppedBits));
      mean_codes[i] = static_cast<std::int8_t>(means_[i] < 0 ? -size : size);
      square_codes[i] =
          static_cast<std::uint8_t>(code_of(fmaxf(squares_[i] * per_square, codes::kLeastSquare), codes::kSquareBase,
                                            draw(job.square_noise, i, codes::kDroppedBits)));
    }
    own<std::int8_t>(job.exp_avg) = mean_codes;
    own<std::uint8_t>(job.exp_avg_sq) = square_codes;
    if (pack_ % kWarp == 0) {
      job.exp_avg_scale[block_] = mean_scale;
      job.exp_avg_sq_scale[block_] = square_scale;
    }
  }

 private:
  template <typename T>
  [[nodiscard]] DT_LANE Pack<T>& own(void* array) const {
    return static_cast<Pack<T>*>(array)[pack_];
  }

  [[nodiscard]] DT_LANE std::uint32_t draw(codes::Noise noise, int i, int bits) const {
    return ((noise.slope * (first_ + i)) + noise.offset) >> (32 - bits);
  }

  [[nodiscard]] DT_LANE Pack<float> load(Array array) const {
    if (array.element == Element::Fp32) {
      return own<float>(array.data);
    }
    const Pack<std::uint16_t> halves = own<std::uint16_t>(array.data);
    Pack<float> values;
    for (int i = 0; i < kPerLane; ++i) {
      values[i] =
          array.element == Element::Bf16 ? std::bit_cast<float>(std::uint32_t{halves[i]} << 16) : from_fp16(halves[i]);
    }
    return values;
  }

  DT_LANE void store_weights(const Job& job, const Pack<float>& masters) const {
    Pack<std::uint16_t> halves;
    if (job.weights.element == Element::Bf16) {
      for (int i = 0; i < kPerLane; ++i) {
        halves[i] = to_bf16(masters[i], draw(job.weight_noise, i, codes::kDroppedWeightBits));
      }
      own<std::uint16_t>(job.weights.data) = halves;
      return;
    }
    own<float>(job.weights.data) = masters;
    if (job.rounded.data != nullptr) {
      for (int i = 0; i < kPerLane; ++i) {
        halves[i] = job.rounded.element == Element::Bf16 ? to_bf16(masters[i], 0x8000) : to_fp16(masters[i]);
      }
      own<std::uint16_t>(job.rounded.data) = halves;
    }
  }

  std::int64_t block_ = 0;
  std::int64_t pack_ = 0;
  /// The index of the lane's first element within its parameter, modulo 2^32 as the noise takes it.
  std::uint32_t first_ = 0;
  Pack<float> means_{};
  Pack<float> squares_{};
};

} // namespace dt::offload::fused
