// Highway compiles this file once for each instruction set, by including it again.

#include "offload/kernels/vector_kernels.h"

#include <algorithm>
#include <cmath>

// Any other processor runs the portable variant, which is kept whatever the compiler's baseline.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#define HWY_COMPILE_ALL_ATTAINABLE
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "offload/kernels/vector_kernels.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "offload/kernels/adamw-inl.h"

HWY_BEFORE_NAMESPACE();
namespace dt::offload::HWY_NAMESPACE {
namespace {

/// The squares of a block are added in fp32, and the blocks in fp64.
constexpr std::int64_t kBlock = 1024;

template <typename Sum, typename Addend>
struct Add {
  Accumulation job;

  template <typename D>
  HWY_INLINE void operator()(D d, std::int64_t i) const {
    const auto term = hn::Mul(Addend::load(d, job.addend, i), hn::Set(d, job.factor));
    Sum::store(d, job.overwrite ? term : hn::Add(Sum::load(d, job.sum, i), term), job.sum, i);
  }
};

template <typename Weight>
struct Split {
  MasterWeights to;
  const float* masters;

  template <typename D>
  HWY_INLINE void operator()(D d, std::int64_t i) const {
    store_master(Weight(), d, Fp32::load(d, masters, i), to, i);
  }
};

template <typename Weight>
struct Join {
  MasterWeights from;
  float* masters;

  template <typename D>
  HWY_INLINE void operator()(D d, std::int64_t i) const {
    Fp32::store(d, load_master(Weight(), d, from, i), masters, i);
  }
};

template <typename Format, typename D>
HWY_INLINE hn::Vec<D> add_square(D d, hn::Vec<D> sum, const void* values, std::int64_t i, float scale) {
  const auto value = hn::Mul(Format::load(d, values, i), hn::Set(d, scale));
  return hn::MulAdd(value, value, sum);
}

template <typename Format>
float scaled_squares(const void* values, Range block, float scale) {
  // Four sums, since each addition waits for the one before it.
  auto first = hn::Zero(kWide);
  auto second = first;
  auto third = first;
  auto fourth = first;
  std::int64_t i = block.begin;
  for (; i + (4 * kLanes) <= block.end; i += 4 * kLanes) {
    first = add_square<Format>(kWide, first, values, i, scale);
    second = add_square<Format>(kWide, second, values, i + kLanes, scale);
    third = add_square<Format>(kWide, third, values, i + (2 * kLanes), scale);
    fourth = add_square<Format>(kWide, fourth, values, i + (3 * kLanes), scale);
  }
  auto tail = hn::Zero(kSingle);
  for (; i < block.end; ++i) {
    tail = add_square<Format>(kSingle, tail, values, i, scale);
  }
  const auto lanes = hn::Add(hn::Add(first, second), hn::Add(third, fourth));
  return hn::GetLane(hn::SumOfLanes(kWide, lanes)) + hn::GetLane(tail);
}

template <typename Format>
double block_squares(const void* values, Range block) {
  const float sum = scaled_squares<Format>(values, block, 1);
  // Finite elements can have squares that fp32 cannot hold, and must not look like an overflowed gradient.
  return std::isinf(sum) ? scaled_squares<Format>(values, block, 0x1p-70F) * 0x1p140 : sum;
}

template <typename Sum, typename Addend>
double accumulate_as(const Accumulation& job, Range range) {
  double total = 0;
  for (std::int64_t begin = range.begin; begin < range.end; begin += kBlock) {
    const Range block{begin, std::min(begin + kBlock, range.end)};
    for_each_element(block.begin, block.end, Add<Sum, Addend>{job});
    total += block_squares<Sum>(job.sum, block);
  }
  return total;
}

template <typename Visitor>
auto with_format(Element element, const Visitor& visit) {
  if (element == Element::Bf16) {
    return visit(Bf16());
  }
  return element == Element::Fp16 ? visit(Fp16()) : visit(Fp32());
}

template <typename Visitor>
void with_masters(const MasterWeights& masters, const Visitor& visit) {
  if (masters.element == Element::Bf16 && masters.rest == nullptr) {
    visit(LoneBf16());
  } else {
    with_format(masters.element, visit);
  }
}

template <typename Weight, typename Gradient>
void update(const AdamWRun& run, Range range) {
  if (run.coded) {
    update_coded<Weight, Gradient>(run, range);
  } else if constexpr (!std::is_same_v<Weight, LoneBf16>) {
    for_each_element(range.begin, range.end,
                     Update<Weight, Gradient>{Formula<Weight, Gradient>(run), run.exp_avg, run.exp_avg_sq});
  }
}

void adamw(const AdamWRun& run, Range range) {
  with_masters(run.master, [&]<typename Weight>(Weight) HWY_ATTR {
    if (run.gradient_element == Element::Fp32) {
      update<Weight, Fp32>(run, range);
    } else {
      update<Weight, Weight>(run, range);
    }
  });
}

double sum_of_squares(const void* values, Element element, Range range) {
  return with_format(element, [&]<typename Format>(Format) HWY_ATTR {
    double total = 0;
    for (std::int64_t begin = range.begin; begin < range.end; begin += kBlock) {
      total += block_squares<Format>(values, {begin, std::min(begin + kBlock, range.end)});
    }
    return total;
  });
}

double accumulate(const Accumulation& job, Range range) {
  return with_format(job.addend_element, [&]<typename Addend>(Addend) HWY_ATTR {
    return job.sum_element == Element::Fp32 ? accumulate_as<Fp32, Addend>(job, range)
                                            : accumulate_as<Addend, Addend>(job, range);
  });
}

void split_masters(const MasterWeights& to, const float* masters) {
  with_masters(to,
               [&]<typename Weight>(Weight) HWY_ATTR { for_each_element(0, to.count, Split<Weight>{to, masters}); });
}

void join_masters(const MasterWeights& from, float* masters) {
  with_masters(from,
               [&]<typename Weight>(Weight) HWY_ATTR { for_each_element(0, from.count, Join<Weight>{from, masters}); });
}

constexpr VectorKernels kKernels{adamw, sum_of_squares, accumulate, split_masters, join_masters};

} // namespace
} // namespace dt::offload::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dt::offload {

const VectorKernels* find_vector_kernels(InstructionSet set) {
  const auto if_supported = [](std::int64_t target, const VectorKernels* kernels) {
    return (hwy::SupportedTargets() & target) != 0 ? kernels : nullptr;
  };
  switch (set) {
    case InstructionSet::Avx512:
      return if_supported(HWY_AVX3, HWY_CHOOSE_AVX3(kKernels));
    case InstructionSet::Avx2:
      return if_supported(HWY_AVX2, HWY_CHOOSE_AVX2(kKernels));
    case InstructionSet::Neon:
      return if_supported(HWY_NEON, HWY_CHOOSE_NEON(kKernels));
    case InstructionSet::Portable:
      return HWY_CHOOSE_FALLBACK(kKernels);
  }
  return nullptr;
}

} // namespace dt::offload
#endif
