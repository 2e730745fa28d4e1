// The update with 8-bit moments, in every variant of the kernels.

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <gtest/gtest.h>

#include <array>
#include <numeric>
#include <random>

#include "tests/kernels/coded_reference.h"

namespace dt::offload {
namespace {

using dt::testing::CodedReference;

constexpr std::int64_t kBlock = 256;

struct Weights {
  Element element;
  bool without_masters = false;
};

constexpr Weights kFp32{Element::Fp32};
constexpr Weights kLoneBf16{Element::Bf16, true};
constexpr std::array kAllWeights{kFp32, Weights{Element::Bf16}, Weights{Element::Fp16}, kLoneBf16};

/// Normal values times 2^-octaves to 1, which both 16-bit types hold exactly.
std::vector<float> spread(std::int64_t count, unsigned seed, int octaves = 0) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) {
    value = c10::Half(c10::BFloat16(std::ldexp(normal(generator), -static_cast<int>(generator() % (octaves + 1)))));
  }
  return values;
}

/// One parameter. `stored` holds the moments that the kernels work on.
struct State {
  State(Weights weights, const std::vector<float>& initial)
      : kind(weights), count(std::ssize(initial)), stored(initial), weight(count), rest(count) {
    store_masters(run(0, count).master, initial.data());
  }

  AdamWRun run(std::int64_t begin, std::int64_t end, const float* gradient = nullptr) {
    const auto at = [&](std::vector<float>& array, bool wide) -> void* {
      return reinterpret_cast<char*>(array.data()) + (begin * (wide ? 4 : 2));
    };
    AdamWRun result = settings;
    result.master = {kind.element, at(weight, kind.element == Element::Fp32), nullptr, end - begin};
    if (kind.element != Element::Fp32 && !kind.without_masters) {
      result.master.rest = at(rest, kind.element == Element::Fp16);
    }
    result.coded = {stored.mean_codes.data() + begin, stored.square_codes.data() + begin,
                    stored.mean_scales.data() + (begin / kBlock), stored.square_scales.data() + (begin / kBlock),
                    begin};
    result.gradient = gradient != nullptr ? gradient + begin : nullptr;
    return result;
  }

  void step(HostKernels& kernels, const std::vector<float>& gradient, bool in_weights_type = false) {
    AdamWRun whole = run(0, count, gradient.data());
    std::vector<std::uint16_t> halves;
    if (in_weights_type && kind.element != Element::Fp32) {
      for (const float value : gradient) {
        halves.push_back(kind.element == Element::Bf16 ? c10::BFloat16(value).x : c10::Half(value).x);
      }
      whole.gradient = halves.data();
      whole.gradient_element = kind.element;
    }
    kernels.adamw({&whole, 1});
    ++settings.step;
  }

  std::vector<float> masters() {
    std::vector<float> result(count);
    load_masters(run(0, count).master, result.data());
    return result;
  }

  Weights kind;
  std::int64_t count;
  CodedReference stored;
  std::vector<float> weight;
  std::vector<float> rest;
  AdamWRun settings{.lr = 1e-3, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8};
};

class Coded : public ::testing::TestWithParam<InstructionSet> {
 protected:
  HostKernels kernels_{3, GetParam()};
};

INSTANTIATE_TEST_SUITE_P(Supported, Coded, ::testing::ValuesIn(supported_instruction_sets()), [](const auto& test) {
  std::string name(name_of(test.param));
  std::erase(name, '-');
  return name;
});

TEST_P(Coded, EachStepIsTheReferences) {
  constexpr std::int64_t kCount = 20 * kBlock;
  for (const Weights weights : kAllWeights) {
    State state(weights, spread(kCount, 1));
    state.settings.weight_decay = 0.1;
    state.settings.gradient_factor = 0.37;
    int otherwise = 0;
    for (unsigned step = 0; step < 6; ++step) {
      const std::vector<float> gradient = spread(kCount, 2 + step, 20);
      CodedReference expected = state.stored;
      std::ranges::copy(state.masters(), expected.masters.begin());
      expected.step(gradient, state.settings, weights.without_masters);
      state.step(kernels_, gradient, step % 2 == 1);

      const std::vector<float> masters = state.masters();
      for (std::int64_t i = 0; i < kCount; ++i) {
        const std::int64_t block = i / kBlock;
        ASSERT_NEAR(state.stored.mean_scales[block] / expected.mean_scales[block], 1, 1e-6);
        ASSERT_NEAR(state.stored.square_scales[block] / expected.square_scales[block], 1, 1e-6);
        ASSERT_NEAR(state.stored.mean_codes[i], expected.mean_codes[i], 1) << i;
        ASSERT_NEAR(state.stored.square_codes[i], expected.square_codes[i], 1) << i;
        ASSERT_NEAR(masters[i], expected.masters[i], weights.without_masters ? std::abs(masters[i]) / 127 : 1e-6) << i;
        otherwise += static_cast<int>(state.stored.mean_codes[i] != expected.mean_codes[i] ||
                                      state.stored.square_codes[i] != expected.square_codes[i] ||
                                      std::abs(masters[i] - expected.masters[i]) > 1e-6);
      }
    }
    EXPECT_LE(otherwise, 3); // Where fp32's own rounding tips a draw.
  }
}

TEST_P(Coded, NeitherCutsNorThreadsChangeAnUpdate) {
  constexpr std::int64_t kCount = 1100 * kBlock;
  const std::vector<float> gradient = spread(kCount, 2, 10);
  State whole(kLoneBf16, spread(kCount, 1));
  State cut = whole;
  std::vector<AdamWRun> runs;
  for (std::int64_t begin = 0; begin < kCount; begin += runs.back().master.count) {
    runs.push_back(cut.run(begin, std::min(begin + (kBlock * (std::ssize(runs) % 7)), kCount), gradient.data()));
  }
  kernels_.adamw(runs);
  HostKernels alone(1, GetParam());
  whole.step(alone, gradient);
  EXPECT_TRUE(cut.masters() == whole.masters());
  EXPECT_TRUE(cut.stored.mean_codes == whole.stored.mean_codes);
  EXPECT_TRUE(cut.stored.square_codes == whole.stored.square_codes);
  EXPECT_TRUE(cut.stored.square_scales == whole.stored.square_scales);
}

TEST_P(Coded, MomentsThatDecaySlowlyBesideASteadyOneDoNotStall) {
  constexpr std::int64_t kCount = 8 * kBlock;
  State state(kFp32, std::vector<float>(kCount));
  state.settings.beta1 = 0.998;
  std::vector<float> gradient(kCount, 1000);
  state.step(kernels_, gradient);
  for (std::int64_t i = 0; i < kCount; ++i) {
    gradient[i] = i % kBlock == 0 ? 1000 : 0;
  }
  for (int step = 0; step < 1000; ++step) {
    state.step(kernels_, gradient);
  }
  double mean = 0;
  double square = 0;
  for (std::int64_t i = 0; i < kCount; ++i) {
    mean += gradient[i] == 0 ? state.stored.mean(i) : 0;
    square += gradient[i] == 0 ? state.stored.square(i) : 0;
  }
  EXPECT_NEAR(mean / (8 * 255) / (2 * std::pow(0.998, 1000)), 1, 0.1);
  EXPECT_NEAR(square / (8 * 255) / (1000 * std::pow(0.999, 1000)), 1, 0.1);
}

TEST_P(Coded, SmallEntriesBesideLargeOnesNeverTakeLongSteps) {
  State state(kFp32, std::vector<float>(kBlock));
  state.settings.eps = 1e-30;
  std::vector<float> gradient(kBlock);
  for (int i = 0; i < 200; ++i) {
    gradient[i] = std::exp2(static_cast<float>(-i) / 5);
  }
  constexpr int kSteps = 200;
  for (int step = 0; step < kSteps; ++step) {
    const std::vector<float> before = state.masters();
    state.step(kernels_, gradient);
    const std::vector<float> after = state.masters();
    for (int i = 0; i < kBlock; ++i) {
      ASSERT_LT(std::abs(after[i] - before[i]), 2.5 * state.settings.lr) << i; // Exact AdamW moves each by lr.
    }
  }
  const std::vector<float> masters = state.masters();
  for (int i = 0; i <= 70; ++i) { // Down to 2^-14 of the largest.
    EXPECT_NEAR(masters[i] / (kSteps * state.settings.lr), -1, 0.2) << i;
  }
  EXPECT_EQ(masters.back(), 0);
}

TEST_P(Coded, AWeightWithoutAMasterFollowsStepsFarBelowItsLastPlace) {
  constexpr std::int64_t kCount = 16 * kBlock;
  State state(kLoneBf16, std::vector<float>(kCount, 1.5));
  state.settings.lr = 1e-4; // bf16's last place is 78 times that.
  for (int step = 0; step < 1000; ++step) {
    state.step(kernels_, std::vector<float>(kCount, 1));
  }
  const std::vector<float> weights = state.masters();
  EXPECT_NEAR(std::accumulate(weights.begin(), weights.end(), 0.0) / kCount, 1.4, 0.003);
}

TEST_P(Coded, NeitherIdleNorHugeGradientsSpoilABlock) {
  for (const float outlier : {0.0F, 1e-30F, 3e38F}) {
    State state(kLoneBf16, spread(kBlock, 1));
    std::vector<float> gradient(kBlock);
    gradient[7] = outlier;
    for (int step = 0; step < 3; ++step) {
      state.step(kernels_, gradient);
    }
    std::vector<float> masters = state.masters();
    masters[7] = spread(kBlock, 1)[7];
    EXPECT_EQ(masters, spread(kBlock, 1));
    EXPECT_TRUE(std::isnormal(state.stored.mean_scales[0]) && std::isnormal(state.stored.square_scales[0]));
  }
}

// A run that resumes from a checkpoint must draw what the uninterrupted one would have.
TEST(CodedMoments, TheNoiseIsSplitMix64s) {
  const codes::Noise noise(codes::Rounded::Square, 0); // That generator's first number from the seed 0.
  EXPECT_EQ(noise.slope, 0xE220A839U);
  EXPECT_EQ(noise.offset, 0x7B1DCDAFU);
}

TEST(CodedMoments, ComeInWholeBlocksAndApartFromOthers) {
  HostKernels kernels(1);
  State state(kLoneBf16, spread(kBlock, 1));
  std::array runs{state.run(0, 100), AdamWRun{}};
  EXPECT_THROW(kernels.adamw({runs.data(), 1}), std::invalid_argument);
  runs[0] = state.run(0, 0);
  EXPECT_THROW(kernels.adamw(runs), std::invalid_argument);
  runs[0] = state.run(0, kBlock);
  runs[0].coded.reset();
  EXPECT_THROW(kernels.adamw({runs.data(), 1}), std::invalid_argument);
}

} // namespace
} // namespace dt::offload
