// Prodigy (Mishchenko and Defazio, 2023), as prodigyopt has it: Adam whose rate is multiplied by d, a growing estimate
// of the distance from the first weights to a solution. One pass sums what that estimate needs over all parameters.

#include <ATen/ops/sqrt.h>
#include <ATen/ops/sub.h>
#include <ATen/ops/sum.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "dt/errors.h"
#include "runtime/optim/update_rule.h"

namespace dt::runtime {
namespace {

// These are the places in TensorRun::arrays.
constexpr std::size_t kMean = 0;
constexpr std::size_t kSquare = 1;
constexpr std::size_t kGradientSum = 2;
constexpr std::size_t kFirstWeights = 3;

// These are the places among the totals.
constexpr int kProgress = 0;
constexpr int kDenominator = 1;

// These are the places among the numbers.
constexpr std::size_t kDistance = 0;
constexpr std::size_t kNumerator = 1;
constexpr std::size_t kStepsTaken = 2;
constexpr std::array kNumberNames{"d", "d_numerator", "k"};

/// The factors of one step, which follow from the numbers before it.
struct Factors {
  Factors(const OptimizerOptions& options, std::span<const double> numbers)
      : beta3(options.prodigy.beta3.value_or(std::sqrt(options.beta2))),
        distance(std::max(numbers[kDistance], options.prodigy.d0)),
        growth(distance / options.prodigy.d0),
        rate(distance * options.lr) {
    if (options.prodigy.use_bias_correction) {
      const double step = numbers[kStepsTaken] + 1;
      rate *= std::sqrt(1 - std::pow(options.beta2, step)) / (1 - std::pow(options.beta1, step));
    }
    gradient_weight = growth * (options.prodigy.safeguard_warmup ? distance : rate);
  }

  double beta3;
  double distance;
  double growth;
  double rate;
  double gradient_weight = 0;
};

void add_coupled_decay(const TensorRun& run) {
  if (!run.options.prodigy.decouple && run.options.weight_decay != 0) {
    run.gradient.add_(run.weights, run.options.weight_decay);
  }
}

void add_to_total(const TensorRun& run, int total, const at::Tensor& values) {
  at::Tensor sum = run.scratch[1].narrow(0, 0, 1);
  run.totals.narrow(0, total, 1).add_(at::sum_out(sum, values, 0, /*keepdim=*/true));
}

const OptimizerOptions& fastest_of(std::span<const OptimizerOptions> groups) {
  return *std::ranges::max_element(groups, {}, &OptimizerOptions::lr);
}

class ProdigyRule final : public UpdateRule {
 public:
  [[nodiscard]] std::vector<StateArray> arrays() const override { return {{"exp_avg"}, {"exp_avg_sq"}, {"s"}, {"p0"}}; }
  [[nodiscard]] std::size_t scratch_count(at::ScalarType /*weights*/) const override { return 2; }
  [[nodiscard]] double device_bytes_moved() const override { return 200; }

  [[nodiscard]] Passes passes() const override {
    return {.count = 1,
            .totals = 2,
            .numbers = kNumberNames,
            .reads_weights = true,
            .reads_arrays = (1U << kGradientSum) | (1U << kFirstWeights)};
  }

  // The gradients' sum is made here for its norm, and again in step(), so that state on a disk is written only once.
  void measure(int /*pass*/, const TensorRun& run) const override {
    if (run.options.lr == 0) {
      return;
    }
    const Factors factors(run.options, run.numbers);
    at::Tensor values = run.scratch[0];
    add_coupled_decay(run);
    if (run.step > 1) { // Until then the weights are the first ones.
      add_to_total(run, kProgress, at::sub_out(values, run.arrays[kFirstWeights], run.weights).mul_(run.gradient));
    }
    values.copy_(run.arrays[kGradientSum]).mul_(factors.beta3).add_(run.gradient, factors.gradient_weight);
    add_to_total(run, kDenominator, values.abs_());
  }

  void conclude(std::span<const OptimizerOptions> groups, std::span<const double> totals,
                std::span<double> numbers) const override {
    const OptimizerOptions& options = fastest_of(groups);
    const Factors factors(options, numbers);
    numbers[kDistance] = factors.distance;
    if (totals[kDenominator] > 0) { // A step without a rate or a gradient does not count.
      numbers[kNumerator] = (factors.beta3 * numbers[kNumerator]) + (factors.growth * factors.rate * totals[kProgress]);
      numbers[kDistance] =
          std::max(factors.distance, options.prodigy.d_coef * numbers[kNumerator] / totals[kDenominator]);
      numbers[kStepsTaken] += 1;
    }
  }

  void step(const TensorRun& run) const override {
    const OptimizerOptions& options = run.options;
    if (run.step == 1) {
      run.arrays[kFirstWeights].copy_(run.weights);
    }
    // prodigyopt goes on moving such a group by its last momentum, but a rate of 0 is how a program freezes one.
    if (options.lr == 0) {
      return;
    }
    const Factors factors(options, run.numbers);
    const double distance = factors.distance;
    add_coupled_decay(run);
    run.arrays[kGradientSum].mul_(factors.beta3).add_(run.gradient, factors.gradient_weight);
    run.arrays[kMean].mul_(options.beta1).add_(run.gradient, distance * (1 - options.beta1));
    run.arrays[kSquare]
        .mul_(options.beta2)
        .addcmul_(run.gradient, run.gradient, distance * distance * (1 - options.beta2));

    const double rate = run.next_numbers[kStepsTaken] > run.numbers[kStepsTaken] ? factors.rate : 0;
    at::Tensor divisor = run.scratch[0];
    at::sqrt_out(divisor, run.arrays[kSquare]).add_(run.next_numbers[kDistance] * options.eps);
    if (options.prodigy.decouple && options.weight_decay != 0) {
      run.weights.add_(run.weights, -options.weight_decay * rate);
    }
    run.weights.addcdiv_(run.arrays[kMean], divisor, -rate);
  }

  void check(const OptimizerOptions& options) const override {
    UpdateRule::check(options);
    const ProdigyOptions& own = options.prodigy;
    const double beta3 = own.beta3.value_or(0);
    require(options.eps > 0, "epsilon", options.eps, "above 0 for Prodigy");
    require(beta3 >= 0 && beta3 < 1, "beta3", beta3, "from 0 to below 1");
    require(own.d0 > 0, "d0", own.d0, "above 0");
    require(own.d_coef > 0, "d_coef", own.d_coef, "above 0");
  }

  void check_together(std::span<const OptimizerOptions> groups) const override {
    const OptimizerOptions& fastest = fastest_of(groups);
    for (const OptimizerOptions& group : groups) {
      if (group.lr != fastest.lr && group.lr != 0) {
        throw InputError(
            fmt::format("Prodigy finds one step size for all groups, but they have the learning rates {} and {}. Give "
                        "them the same one, or 0 to freeze a group.",
                        fastest.lr, group.lr));
      }
      if (group.beta1 != fastest.beta1 || group.beta2 != fastest.beta2 || group.prodigy != fastest.prodigy) {
        throw InputError(
            "Prodigy finds one step size for all groups, but their settings differ. Let only their weight decay and "
            "epsilon differ.");
      }
    }
  }
};

} // namespace

const UpdateRule* prodigy_rule(const OptimizerOptions& options) {
  static const ProdigyRule kRule;
  return options.rule == Prodigy::kRule && options.state == StateType::Fp32 ? &kRule : nullptr;
}

} // namespace dt::runtime
