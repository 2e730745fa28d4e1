// Highway compiles this file once for each instruction set, by including it again.

#include "offload/kernels/vector_kernels.h"

#include <c10/util/Half.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "offload/kernels/moment_codes.h"

// Any other processor runs the portable variant, which is kept whatever the compiler's baseline.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#define HWY_COMPILE_ALL_ATTAINABLE
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "offload/kernels/vector_kernels.cpp"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace dt::offload::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// A loop takes whole vectors, and then what is left one lane at a time. Both use the same operations, so an element's
// result does not depend on where its range was cut.
constexpr hn::ScalableTag<float> kWide;
constexpr hn::CappedTag<float, 1> kSingle;
constexpr auto kLanes = static_cast<std::int64_t>(hn::MaxLanes(kWide));

/// The squares of a block are added in fp32, and the blocks in fp64.
constexpr std::int64_t kBlock = 1024;

/// The bits of `values`, with one NaN for all: rounding another's payload could carry it to zero or infinity.
template <typename D>
HWY_INLINE auto roundable_bits(D d, hn::Vec<D> values) {
  const auto quiet_nan = hn::Set(d, std::numeric_limits<float>::quiet_NaN());
  return hn::BitCast(hn::RebindToUnsigned<D>(), hn::IfThenElse(hn::IsNaN(values), quiet_nan, values));
}

/// The update is too long for the processor to look far ahead of it, and its own prefetcher stops at each page.
template <typename T, std::int64_t Ahead = 512>
HWY_INLINE void prefetch(const void* array, std::int64_t i) {
  // An address, since a pointer may not go past the end of its array.
  const std::uintptr_t address = std::bit_cast<std::uintptr_t>(array) + ((i + Ahead) * sizeof(T));
  __builtin_prefetch(std::bit_cast<const void*>(address));
}

// Formats: each loads and stores element `i` onward of an array, as fp32 lanes.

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

/// A weight without a master.
struct LoneBf16 : Bf16 {};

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

// Masters, by the format of their weights. MasterWeights describes the layouts.

template <typename D>
HWY_INLINE hn::Vec<D> load_master(Fp32 /*format*/, D d, const MasterWeights& from, std::int64_t i) {
  return Fp32::load(d, from.weight, i);
}

template <typename D>
HWY_INLINE void store_master(Fp32 /*format*/, D d, hn::Vec<D> master, const MasterWeights& to, std::int64_t i) {
  Fp32::store(d, master, to.weight, i);
}

template <typename D>
HWY_INLINE hn::Vec<D> load_master(Bf16 /*format*/, D d, const MasterWeights& from, std::int64_t i) {
  const hn::RebindToSigned<D> di;
  const auto rest = hn::LoadU(hn::Rebind<std::int16_t, D>(), static_cast<const std::int16_t*>(from.rest) + i);
  return hn::BitCast(d, hn::Add(hn::BitCast(di, Bf16::load(d, from.weight, i)), hn::PromoteTo(di, rest)));
}

template <typename D>
HWY_INLINE void store_master(Bf16 /*format*/, D d, hn::Vec<D> master, const MasterWeights& to, std::int64_t i) {
  const hn::RebindToUnsigned<D> du;
  const hn::Rebind<std::uint16_t, D> d16;
  const auto bits = roundable_bits(d, master);
  Bf16::store_upper_halves(du, hn::Add(bits, hn::Set(du, 0x8000)), to.weight, i);
  // Read as signed, the lower half is negative exactly when the weight was rounded up.
  hn::StoreU(hn::TruncateTo(d16, bits), d16, static_cast<std::uint16_t*>(to.rest) + i);
}

template <typename D>
HWY_INLINE hn::Vec<D> load_master(LoneBf16 /*format*/, D d, const MasterWeights& from, std::int64_t i) {
  return Bf16::load(d, from.weight, i);
}

template <typename D>
HWY_INLINE void store_master(LoneBf16 /*format*/, D d, hn::Vec<D> master, const MasterWeights& to, std::int64_t i) {
  const hn::RebindToUnsigned<D> du;
  Bf16::store_upper_halves(du, hn::Add(roundable_bits(d, master), hn::Set(du, 0x8000)), to.weight, i);
}

template <typename D>
HWY_INLINE hn::Vec<D> load_master(Fp16 /*format*/, D d, const MasterWeights& from, std::int64_t i) {
  return Fp32::load(d, from.rest, i);
}

template <typename D>
HWY_INLINE void store_master(Fp16 /*format*/, D d, hn::Vec<D> master, const MasterWeights& to, std::int64_t i) {
  Fp16::store(d, master, to.weight, i);
  Fp32::store(d, master, to.rest, i);
}

// Operations: each handles the lanes of `d` from element `i` on.

/// Takes `operation` by value, so that its fields stay in registers across stores that might alias them.
template <typename Operation>
HWY_INLINE void for_each_element(Range range, const Operation operation) {
  std::int64_t i = range.begin;
  for (; i + kLanes <= range.end; i += kLanes) {
    operation(kWide, i);
  }
  for (; i < range.end; ++i) {
    operation(kSingle, i);
  }
}

/// AdamW's arithmetic, however the moments are stored.
template <typename Weight, typename Gradient>
struct Formula {
  explicit Formula(const AdamWRun& run)
      : master(run.master),
        gradients(run.gradient),
        gradient_factor(static_cast<float>(run.gradient_factor)),
        beta1(static_cast<float>(run.beta1)),
        beta2(static_cast<float>(run.beta2)),
        gain1(static_cast<float>(1 - run.beta1)),
        gain2(static_cast<float>(1 - run.beta2)),
        eps(static_cast<float>(run.eps)),
        decay(static_cast<float>(1 - (run.lr * run.weight_decay))),
        step_size(static_cast<float>(run.lr / (1 - std::pow(run.beta1, run.step)))),
        root_correction(static_cast<float>(1 / std::sqrt(1 - std::pow(run.beta2, run.step)))) {}

  /// Adds the gradient to moments that have decayed already.
  template <typename D>
  HWY_INLINE void add_gradient(D d, hn::Vec<D>& mean, hn::Vec<D>& square, std::int64_t i) const {
    prefetch<typename Gradient::Bits>(gradients, i);
    const auto gradient = hn::Mul(Gradient::load(d, gradients, i), hn::Set(d, gradient_factor));
    mean = hn::MulAdd(hn::Set(d, gain1), gradient, mean);
    square = hn::MulAdd(hn::Mul(hn::Set(d, gain2), gradient), gradient, square);
  }

  template <typename D>
  [[nodiscard]] HWY_INLINE hn::Vec<D> next_master(D d, hn::Vec<D> mean, hn::Vec<D> square, std::int64_t i) const {
    prefetch<typename Weight::Bits>(master.weight, i);
    if constexpr (std::is_same_v<Weight, Bf16> || std::is_same_v<Weight, Fp16>) {
      prefetch<std::conditional_t<std::is_same_v<Weight, Bf16>, std::int16_t, float>>(master.rest, i);
    }
    const auto denominator = hn::MulAdd(hn::Sqrt(square), hn::Set(d, root_correction), hn::Set(d, eps));
    const auto decayed = hn::Mul(load_master(Weight(), d, master, i), hn::Set(d, decay));
    return hn::NegMulAdd(hn::Set(d, step_size), hn::Div(mean, denominator), decayed);
  }

  MasterWeights master;
  const void* gradients;
  float gradient_factor;
  float beta1;
  float beta2;
  float gain1;
  float gain2;
  float eps;
  float decay;
  float step_size;
  float root_correction;
};

template <typename Weight, typename Gradient>
struct Update {
  Formula<Weight, Gradient> formula;
  float* exp_avg;
  float* exp_avg_sq;

  template <typename D>
  HWY_INLINE void operator()(D d, std::int64_t i) const {
    prefetch<float>(exp_avg, i);
    prefetch<float>(exp_avg_sq, i);
    auto mean = hn::Mul(hn::Set(d, formula.beta1), Fp32::load(d, exp_avg, i));
    auto square = hn::Mul(hn::Set(d, formula.beta2), Fp32::load(d, exp_avg_sq, i));
    formula.add_gradient(d, mean, square, i);
    // Under a zero gradient the mean would decay to a subnormal and stay there, and those slow many processors down.
    mean = hn::IfThenZeroElse(hn::Lt(hn::Abs(mean), hn::Set(d, std::numeric_limits<float>::min())), mean);
    const auto master = formula.next_master(d, mean, square, i);
    Fp32::store(d, mean, exp_avg, i);
    Fp32::store(d, square, exp_avg_sq, i);
    store_master(Weight(), d, master, formula.master, i);
  }
};

// Coded moments: see Note [8-bit moments]. Blocks are whole vectors, and values are relative to their block's scale.

constexpr hn::RebindToSigned<decltype(kWide)> kSigned;
constexpr hn::RebindToUnsigned<decltype(kWide)> kUnsigned;
constexpr hn::Rebind<std::uint8_t, decltype(kWide)> kBytes;
using Floats = hn::Vec<decltype(kWide)>;
using Integers = hn::Vec<decltype(kSigned)>;
using Words = hn::Vec<decltype(kUnsigned)>;

/// The noise for one vector after another, from element `first` of a parameter on.
class Draws {
 public:
  Draws(codes::Noise noise, std::int64_t first)
      : next_(hn::Add(hn::Mul(hn::Iota(kUnsigned, 0), hn::Set(kUnsigned, noise.slope)),
                      hn::Set(kUnsigned, (noise.slope * static_cast<std::uint32_t>(first)) + noise.offset))),
        stride_(hn::Set(kUnsigned, noise.slope * static_cast<std::uint32_t>(kLanes))) {}

  template <int Bits>
  HWY_INLINE Words add_to(Words bits) {
    const Words sum = hn::Add(bits, hn::ShiftRight<32 - Bits>(next_));
    next_ = hn::Add(next_, stride_);
    return sum;
  }

 private:
  Words next_;
  Words stride_;
};

HWY_INLINE Floats value_of(Integers code, std::int32_t base) {
  return hn::BitCast(kWide, hn::ShiftLeft<codes::kDroppedBits>(hn::Add(code, hn::Set(kSigned, base))));
}

HWY_INLINE Integers code_of(Floats value, std::int32_t base, Draws& draws) {
  const Words bits = draws.add_to<codes::kDroppedBits>(hn::BitCast(kUnsigned, hn::Min(value, hn::Set(kWide, 1))));
  return hn::Sub(hn::BitCast(kSigned, hn::ShiftRight<codes::kDroppedBits>(bits)), hn::Set(kSigned, base));
}

HWY_INLINE void store_codes(Integers code, void* array, std::int64_t i) {
  hn::StoreU(hn::TruncateTo(kBytes, hn::BitCast(kUnsigned, code)), kBytes, static_cast<std::uint8_t*>(array) + i);
}

HWY_INLINE Floats load_mean(const std::int8_t* array, std::int64_t i) {
  const Integers code = hn::PromoteTo(kSigned, hn::LoadU(hn::Rebind<std::int8_t, decltype(kWide)>(), array + i));
  const Floats magnitude = hn::Sub(value_of(hn::Abs(code), codes::kMeanBase), hn::Set(kWide, codes::kMeanOffset));
  return hn::CopySignToAbs(magnitude, hn::BitCast(kWide, code));
}

HWY_INLINE void store_mean(Floats mean, Draws& draws, std::int8_t* array, std::int64_t i) {
  const Integers code = code_of(hn::Add(hn::Abs(mean), hn::Set(kWide, codes::kMeanOffset)), codes::kMeanBase, draws);
  const Integers sign = hn::BroadcastSignBit(hn::BitCast(kSigned, mean));
  store_codes(hn::Sub(hn::Xor(code, sign), sign), array, i);
}

HWY_INLINE Floats load_square(const std::uint8_t* array, std::int64_t i) {
  return value_of(hn::PromoteTo(kSigned, hn::LoadU(kBytes, array + i)), codes::kSquareBase);
}

HWY_INLINE void store_square(Floats square, Draws& draws, std::uint8_t* array, std::int64_t i) {
  store_codes(code_of(hn::Max(square, hn::Set(kWide, codes::kLeastSquare)), codes::kSquareBase, draws), array, i);
}

HWY_INLINE float scale_of(Floats largest) {
  return std::clamp(hn::GetLane(hn::MaxOfLanes(kWide, largest)), codes::kLeastScale, codes::kLargestScale);
}

/// A block's moments wait in the cache until its new scales are known. The weights step by them before they are
/// rounded.
template <typename Weight, typename Gradient>
void update_coded(const AdamWRun& run, Range range) {
  const Formula<Weight, Gradient> formula(run);
  const CodedMoments coded = *run.coded;
  Draws mean_draws({codes::Rounded::Mean, run.step}, coded.first + range.begin);
  Draws square_draws({codes::Rounded::Square, run.step}, coded.first + range.begin);
  Draws weight_draws({codes::Rounded::Weight, run.step}, coded.first + range.begin);
  HWY_ALIGN std::array<float, codes::kBlock> means;
  HWY_ALIGN std::array<float, codes::kBlock> squares;
  for (std::int64_t begin = range.begin; begin < range.end; begin += codes::kBlock) {
    float& mean_scale = coded.exp_avg_scale[begin / codes::kBlock];
    float& square_scale = coded.exp_avg_sq_scale[begin / codes::kBlock];
    const Floats mean_factor = hn::Set(kWide, formula.beta1 * mean_scale);
    const Floats square_factor = hn::Set(kWide, formula.beta2 * square_scale);
    Floats largest_mean = hn::Zero(kWide);
    Floats largest_square = hn::Zero(kWide);
    for (std::int64_t lane = 0; lane < codes::kBlock; lane += kLanes) {
      const std::int64_t i = begin + lane;
      prefetch<std::int8_t>(coded.exp_avg, i);
      prefetch<std::uint8_t>(coded.exp_avg_sq, i);
      Floats mean = hn::Mul(load_mean(coded.exp_avg, i), mean_factor);
      Floats square = hn::Mul(load_square(coded.exp_avg_sq, i), square_factor);
      formula.add_gradient(kWide, mean, square, i);
      const Floats master = formula.next_master(kWide, mean, square, i);
      if constexpr (std::is_same_v<Weight, LoneBf16>) {
        const Words bits = weight_draws.add_to<codes::kDroppedWeightBits>(roundable_bits(kWide, master));
        Bf16::store_upper_halves(kUnsigned, bits, formula.master.weight, i);
      } else {
        store_master(Weight(), kWide, master, formula.master, i);
      }
      hn::Store(mean, kWide, means.data() + lane);
      hn::Store(square, kWide, squares.data() + lane);
      largest_mean = hn::Max(largest_mean, hn::Abs(mean));
      largest_square = hn::Max(largest_square, square);
    }
    mean_scale = scale_of(largest_mean);
    square_scale = scale_of(largest_square);
    const Floats per_mean = hn::Set(kWide, 1 / mean_scale);
    const Floats per_square = hn::Set(kWide, 1 / square_scale);
    for (std::int64_t lane = 0; lane < codes::kBlock; lane += kLanes) {
      const std::int64_t i = begin + lane;
      store_mean(hn::Mul(hn::Load(kWide, means.data() + lane), per_mean), mean_draws, coded.exp_avg, i);
      store_square(hn::Mul(hn::Load(kWide, squares.data() + lane), per_square), square_draws, coded.exp_avg_sq, i);
    }
  }
}

template <typename Sum, typename Addend>
struct Add {
  Accumulation job;

  template <typename D>
  HWY_INLINE void operator()(D d, std::int64_t i) const {
    const auto term = hn::Mul(Addend::load(d, job.addend, i), hn::Set(d, job.factor));
    Sum::store(d, job.overwrite ? term : hn::Add(Sum::load(d, job.sum, i), term), job.sum, i);
  }
};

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
    for_each_element(block, Add<Sum, Addend>{job});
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
    for_each_element(range, Update<Weight, Gradient>{Formula<Weight, Gradient>(run), run.exp_avg, run.exp_avg_sq});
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

void add_terms(void* result, std::span<const void* const> terms, Element element, std::int64_t count, float scale) {
  with_format(element, [&]<typename Format>(Format) HWY_ATTR {
    if (terms.size() == 2) {
      for_each_element({0, count}, Total<Format, std::array<const void*, 2>>{result, {terms[0], terms[1]}, scale});
    } else {
      for_each_element({0, count}, Total<Format, std::span<const void* const>>{result, terms, scale});
    }
  });
}

void split_masters(const MasterWeights& to, const float* masters) {
  with_masters(to,
               [&]<typename Weight>(Weight) HWY_ATTR { for_each_element({0, to.count}, Split<Weight>{to, masters}); });
}

void join_masters(const MasterWeights& from, float* masters) {
  with_masters(
      from, [&]<typename Weight>(Weight) HWY_ATTR { for_each_element({0, from.count}, Join<Weight>{from, masters}); });
}

constexpr VectorKernels kKernels{adamw, sum_of_squares, accumulate, add_terms, split_masters, join_masters};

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
