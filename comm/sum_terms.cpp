// Highway compiles this file once for each instruction set, by including it again.

#include "comm/sum_terms.h"

#include <array>

#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "comm/sum_terms.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "base/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace dt::comm::HWY_NAMESPACE {
namespace {

using namespace simd::HWY_NAMESPACE;

/// `Terms` is a span, or an array, whose addresses stay in registers.
template <typename Format, typename Terms>
struct Total {
  void* result;
  Terms terms;
  float scale;

  template <typename D>
  HWY_INLINE hn::Vec<D> term(D d, std::size_t index, std::int64_t i) const {
    prefetch<typename Format::Bits, 2048 / sizeof(typename Format::Bits)>(terms[index], i);
    return terms[index] != nullptr ? Format::load(d, terms[index], i) : hn::Zero(d);
  }

  template <typename D>
  HWY_INLINE void operator()(D d, std::int64_t i) const {
    auto sum = term(d, 0, i);
    for (std::size_t index = 1; index < terms.size(); ++index) {
      sum = hn::Add(sum, term(d, index, i));
    }
    Format::store(d, hn::Mul(sum, hn::Set(d, scale)), result, i);
  }
};

template <typename Format>
void sum_as(void* result, std::span<const void* const> terms, std::int64_t count, float scale) {
  if (terms.size() == 2) {
    for_each_element(0, count, Total<Format, std::array<const void*, 2>>{result, {terms[0], terms[1]}, scale});
  } else {
    for_each_element(0, count, Total<Format, std::span<const void* const>>{result, terms, scale});
  }
}

void sum_any(void* result, std::span<const void* const> terms, c10::ScalarType dtype, std::int64_t count, float scale) {
  const auto sum = dtype == c10::kBFloat16 ? sum_as<Bf16> : dtype == c10::kHalf ? sum_as<Fp16> : sum_as<Fp32>;
  sum(result, terms, count, scale);
}

} // namespace
} // namespace dt::comm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dt::comm {

HWY_EXPORT(sum_any);

void sum_terms(void* result, std::span<const void* const> terms, c10::ScalarType dtype, std::int64_t count,
               float scale) {
  HWY_DYNAMIC_DISPATCH(sum_any)(result, terms, dtype, count, scale);
}

} // namespace dt::comm
#endif
