// The AdamW update, with moments in fp32 and in 8 bits.

// Highway's guard, which admits the file once for each instruction set.
#if defined(DT_KERNELS_ADAMW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DT_KERNELS_ADAMW_INL_H
#undef DT_KERNELS_ADAMW_INL_H
#else
#define DT_KERNELS_ADAMW_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <limits>
#include <type_traits>

#include "base/simd-inl.h"
#include "offload/kernels/adamw_factors.h"
#include "offload/kernels/moment_codes.h"
#include "offload/kernels/vector_kernels.h"

HWY_BEFORE_NAMESPACE();
namespace dt::offload::HWY_NAMESPACE {
namespace {

using namespace simd::HWY_NAMESPACE;

/// A weight without a master.
struct LoneBf16 : Bf16 {};

// These load and store masters by the format of their weights. MasterWeights describes the layouts.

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

/// AdamW's arithmetic, however the moments are stored.
template <typename Weight, typename Gradient>
struct Formula : AdamWFactors {
  explicit Formula(const AdamWRun& run) : AdamWFactors(of(run)), master(run.master), gradients(run.gradient) {}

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

} // namespace
} // namespace dt::offload::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
