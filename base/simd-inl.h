// Every vector kernel is made of these: arrays of each format as fp32 lanes, and the loop over them.

// This is Highway's guard, which admits the file once for each instruction set.
#if defined(DT_BASE_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DT_BASE_SIMD_INL_H
#undef DT_BASE_SIMD_INL_H
#else
#define DT_BASE_SIMD_INL_H
#endif

#include <c10/util/Half.h>
#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>

HWY_BEFORE_NAMESPACE();
namespace dt::simd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// A loop takes whole vectors, and then what is left one lane at a time. Both use the same operations, so an element's
// result does not depend on where its range was cut.
constexpr hn::ScalableTag<float> kWide;
constexpr hn::CappedTag<float, 1> kSingle;
constexpr auto kLanes = static_cast<std::int64_t>(hn::MaxLanes(kWide));

/// Returns the bits of `values`, with one NaN for all: rounding another's payload could carry it to zero or infinity.
template <typename D>
HWY_INLINE auto roundable_bits(D d, hn::Vec<D> values) {
  const auto quiet_nan = hn::Set(d, std::numeric_limits<float>::quiet_NaN());
  return hn::BitCast(hn::RebindToUnsigned<D>(), hn::IfThenElse(hn::IsNaN(values), quiet_nan, values));
}

/// A kernel may be too long for the processor to look far ahead of it, and its own prefetcher stops at each page.
template <typename T, std::int64_t Ahead = 512>
HWY_INLINE void prefetch(const void* array, std::int64_t i) {
  // It is computed as a number, since a pointer may not go past the end of its array.
  const std::uintptr_t address = std::bit_cast<std::uintptr_t>(array) + ((i + Ahead) * sizeof(T));
  __builtin_prefetch(std::bit_cast<const void*>(address));
}

// Each format loads and stores element `i` onward of an array, as fp32 lanes.

struct Fp32 {
  using Bits = std::uint32_t;

  template <typename D>
  static HWY_INLINE hn::Vec<D> load(D d, const void* array, std::int64_t i) {
    return hn::LoadU(d, static_cast<const float*>(array) + i);
  }

  template <typename D>
  static HWY_INLINE void store(D d, hn::Vec<D> values, void* array, std::int64_t i) {
    hn::StoreU(values, d, static_cast<float*>(array) + i);
  }
};

struct Bf16 {
  using Bits = std::uint16_t;

  template <typename D>
  static HWY_INLINE hn::Vec<D> load(D d, const void* array, std::int64_t i) {
    const auto halves = hn::LoadU(hn::Rebind<std::uint16_t, D>(), static_cast<const std::uint16_t*>(array) + i);
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), halves)));
  }

  /// Rounds to nearest even, where Highway's own conversion may truncate.
  template <typename D>
  static HWY_INLINE void store(D d, hn::Vec<D> values, void* array, std::int64_t i) {
    const hn::RebindToUnsigned<D> du;
    const auto bits = roundable_bits(d, values);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(du, 1));
    store_upper_halves(du, hn::Add(bits, hn::Add(odd, hn::Set(du, 0x7FFF))), array, i);
  }

  template <typename DU>
  static HWY_INLINE void store_upper_halves(DU /*du*/, hn::Vec<DU> bits, void* array, std::int64_t i) {
    const hn::Rebind<std::uint16_t, DU> d16;
    hn::StoreU(hn::TruncateTo(d16, hn::ShiftRight<16>(bits)), d16, static_cast<std::uint16_t*>(array) + i);
  }
};

struct Fp16 {
  using Bits = std::uint16_t;

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
  // Highway's emulated conversions may truncate, and lose infinity and NaN.
  template <typename D>
  static HWY_INLINE hn::Vec<D> load(D d, const void* array, std::int64_t i) {
    std::array<float, kLanes> lanes{};
    std::copy_n(static_cast<const c10::Half*>(array) + i, hn::Lanes(d), lanes.begin());
    return hn::LoadU(d, lanes.data());
  }

  template <typename D>
  static HWY_INLINE void store(D d, hn::Vec<D> values, void* array, std::int64_t i) {
    std::array<float, kLanes> lanes{};
    hn::StoreU(values, d, lanes.data());
    std::copy_n(lanes.begin(), hn::Lanes(d), static_cast<c10::Half*>(array) + i);
  }
#else
  template <typename D>
  static HWY_INLINE hn::Vec<D> load(D d, const void* array, std::int64_t i) {
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<hwy::float16_t, D>(), static_cast<const hwy::float16_t*>(array) + i));
  }

  template <typename D>
  static HWY_INLINE void store(D /*d*/, hn::Vec<D> values, void* array, std::int64_t i) {
    const hn::Rebind<hwy::float16_t, D> d16;
    hn::StoreU(hn::DemoteTo(d16, values), d16, static_cast<hwy::float16_t*>(array) + i);
  }
#endif
};

/// `operation(d, i)` handles the lanes of `d` from element `i` on. It is taken by value, so that its fields stay in
/// registers across stores that might alias them.
template <typename Operation>
HWY_INLINE void for_each_element(std::int64_t begin, std::int64_t end, const Operation operation) {
  std::int64_t i = begin;
  for (; i + kLanes <= end; i += kLanes) {
    operation(kWide, i);
  }
  for (; i < end; ++i) {
    operation(kSingle, i);
  }
}

} // namespace
} // namespace dt::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
