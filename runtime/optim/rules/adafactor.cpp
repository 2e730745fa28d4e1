// Adafactor (Shazeer and Stern, 2018), as transformers has it without relative steps, parameter scaling or momentum.
// The last two dimensions of a parameter are a matrix, whose second moment is estimated from the means of its rows
// and of its columns. The first pass updates those means, and the second finds the size of the update, to clip it.

#include <ATen/ops/arange.h>
#include <ATen/ops/div.h>
#include <ATen/ops/mean.h>
#include <ATen/ops/rsqrt.h>
#include <ATen/ops/sum.h>
#include <c10/util/accumulate.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "dt/errors.h"
#include "offload/kernels/moment_codes.h"
#include "runtime/optim/update_rule.h"

namespace dt::runtime {
namespace {

constexpr double kDecayExponent = -0.8;

// These are the places in TensorRun::statistics. Only a factored parameter has the last.
constexpr std::size_t kUpdateSquares = 0;
constexpr std::size_t kColumnMeans = 1;
constexpr std::size_t kRowMeans = 2;

/// Factoring a single row or column gives each weight its own second moment, as a vector has. All of those count as
/// matrices of one weight, which the ranks need not share.
struct MatrixShape {
  explicit MatrixShape(at::IntArrayRef shape) {
    if (shape.size() >= 2 && shape.back() > 1 && shape[shape.size() - 2] > 1) {
      rows = shape[shape.size() - 2];
      columns = shape.back();
    }
  }

  [[nodiscard]] std::int64_t size() const { return rows * columns; }
  [[nodiscard]] bool is_factored() const { return size() > 1; }

  std::int64_t rows = 1;
  std::int64_t columns = 1;
};

/// Whole matrices, whole rows of one matrix, or a part of one row.
struct Box {
  /// It has three dimensions, and so do the statistics, which broadcast to it.
  at::Tensor gradient;
  at::Tensor column_means;
  /// These two are defined if the parameter is factored. The second has all rows of the box's matrices.
  at::Tensor row_means;
  at::Tensor all_row_means;
};

/// A run may begin and end anywhere in its parameter, so it has up to five boxes.
std::vector<Box> boxes_of(const TensorRun& run) {
  const MatrixShape matrix(run.shape);
  std::vector<Box> boxes;
  for (std::int64_t first = run.elements.begin; first < run.elements.end; first += boxes.back().gradient.numel()) {
    const std::int64_t left = run.elements.end - first;
    const std::int64_t row = first % matrix.size() / matrix.columns;
    const std::int64_t column = first % matrix.columns;
    const std::int64_t columns = std::min(matrix.columns - column, left);
    const std::int64_t rows = columns < matrix.columns ? 1 : std::min(matrix.rows - row, left / columns);
    const std::int64_t count = rows * columns < matrix.size() ? 1 : left / matrix.size();
    const auto of_matrices = [&](std::size_t statistic) {
      return run.statistics[statistic].narrow(0, (first / matrix.size()) - (run.elements.begin / matrix.size()), count);
    };
    Box& box = boxes.emplace_back();
    box.gradient =
        run.gradient.narrow(0, first - run.elements.begin, count * rows * columns).view({count, rows, columns});
    box.column_means = of_matrices(kColumnMeans).narrow(1, column, columns).unsqueeze(1);
    if (matrix.is_factored()) {
      box.all_row_means = of_matrices(kRowMeans).unsqueeze(2);
      box.row_means = box.all_row_means.narrow(1, row, rows);
    }
  }
  return boxes;
}

at::Tensor scratch_of(const TensorRun& run, std::size_t index, at::IntArrayRef shape) {
  return run.scratch[index].narrow(0, 0, c10::multiply_integers(shape)).view(shape);
}

/// Adds the sums of `values` along a dimension, times a factor, to `sums`.
void add_sums(const TensorRun& run, const at::Tensor& sums, const at::Tensor& values, std::int64_t dimension,
              double factor) {
  at::Tensor own = scratch_of(run, 0, sums.sizes());
  sums.add_(at::sum_out(own, values, dimension, /*keepdim=*/true), factor);
}

/// Divides the run's gradient by the root of its second moment, which gives the update before it is clipped.
void normalise(const TensorRun& run) {
  for (const Box& box : boxes_of(run)) {
    if (box.row_means.defined()) {
      at::Tensor means = scratch_of(run, 1, {box.gradient.size(0), 1, 1});
      at::Tensor shares = scratch_of(run, 0, box.row_means.sizes());
      at::mean_out(means, box.all_row_means, 1, /*keepdim=*/true);
      box.gradient.mul_(at::div_out(shares, box.row_means, means).rsqrt_());
    }
    at::Tensor factors = scratch_of(run, 0, box.column_means.sizes());
    box.gradient.mul_(at::rsqrt_out(factors, box.column_means));
  }
}

/// Rounds fp32 `values` into the run's bf16 weights, with the noise that 8-bit AdamW draws. It overwrites the values
/// and the run's gradient. LibTorch has no arithmetic on uint32, but its int32 wraps alike.
void round_stochastically(const TensorRun& run, const at::Tensor& values) {
  constexpr int kDropped = offload::codes::kDroppedWeightBits;
  const offload::codes::Noise noise(offload::codes::Rounded::Weight, run.step);
  const std::uint32_t first = noise.offset + (noise.slope * static_cast<std::uint32_t>(run.elements.begin));
  at::Tensor draws = run.gradient.view(at::kInt);
  at::arange_out(draws, 0, draws.numel(), 1).mul_(static_cast<std::int32_t>(noise.slope));
  draws.add_(static_cast<std::int32_t>(first)).bitwise_right_shift_(32 - kDropped).bitwise_and_((1 << kDropped) - 1);
  // Noise would carry CUDA's NaN, whose bits are all set but the sign, over to zero.
  values.view(at::kInt).clamp_max_(0x7FFF0000).add_(draws).bitwise_and_(-(1 << kDropped));
  run.weights.copy_(values);
}

class AdafactorRule final : public UpdateRule {
 public:
  /// Without masters, bf16 weights are rounded stochastically.
  explicit AdafactorRule(bool has_masters) : has_masters_(has_masters) {}

  [[nodiscard]] bool keeps_masters(at::ScalarType weights) const override {
    if (!has_masters_ && weights == at::kHalf) {
      throw InputError(
          "the optimizer state fp32_sr rounds bf16 weights, but these are fp16. Pass --mixed_precision bf16, or "
          "--optimizer_state fp32.");
    }
    return has_masters_ && weights != at::kFloat;
  }

  [[nodiscard]] std::vector<StateArray> arrays() const override { return {}; }
  [[nodiscard]] Passes passes() const override { return {.count = 2}; }
  [[nodiscard]] std::size_t scratch_count(at::ScalarType /*weights*/) const override { return 2; }
  [[nodiscard]] double device_bytes_moved() const override { return has_masters_ ? 150 : 220; }

  [[nodiscard]] std::vector<Statistic> statistics(at::IntArrayRef shape) const override {
    const MatrixShape matrix(shape);
    const Statistic update{.block = c10::multiply_integers(shape), .pass = 1};
    if (!matrix.is_factored()) {
      return {update, {.name = "exp_avg_sq", .running = true}};
    }
    return {update,
            {.name = "exp_avg_sq_col", .block = matrix.size(), .width = matrix.columns, .running = true},
            {.name = "exp_avg_sq_row", .block = matrix.size(), .width = matrix.rows, .running = true}};
  }

  [[nodiscard]] double decay(std::int64_t step) const override {
    return 1 - std::pow(static_cast<double>(step), kDecayExponent);
  }

  void measure(int pass, const TensorRun& run) const override {
    if (pass == 1) {
      normalise(run);
      add_sums(run, run.statistics[kUpdateSquares], run.gradient.mul_(run.gradient).unsqueeze(0), 1, 1);
      return;
    }
    const MatrixShape matrix(run.shape);
    const double weight = 1 - decay(run.step);
    run.gradient.mul_(run.gradient).add_(run.options.eps);
    for (const Box& box : boxes_of(run)) {
      add_sums(run, box.column_means, box.gradient, 1, weight / static_cast<double>(matrix.rows));
      if (matrix.is_factored()) {
        add_sums(run, box.row_means, box.gradient, 2, weight / static_cast<double>(matrix.columns));
      }
    }
  }

  void step(const TensorRun& run) const override {
    normalise(run);
    // An update whose root mean square is above 1 is scaled down to that.
    const at::Tensor excess = scratch_of(run, 0, {1}).copy_(run.statistics[kUpdateSquares][0]);
    excess.div_(c10::multiply_integers(run.shape)).sqrt_().clamp_min_(1);
    const bool exact = run.weights.scalar_type() == at::kFloat;
    const at::Tensor masters = exact ? run.weights : run.scratch[1].copy_(run.weights);
    if (run.options.weight_decay != 0) {
      masters.add_(masters, -run.options.weight_decay * run.options.lr);
    }
    masters.addcdiv_(run.gradient, excess, -run.options.lr);
    if (!exact) {
      round_stochastically(run, masters);
    }
  }

  void check(const OptimizerOptions& options) const override {
    UpdateRule::check(options);
    if (options.beta1 != 0 || options.beta2 != 0 || options.eps == 0) {
      throw InputError(
          fmt::format("Adafactor has no betas and needs an epsilon above 0, but was given {}, {} and {}. Make its "
                      "options with dt's Adafactor.",
                      options.beta1, options.beta2, options.eps));
    }
  }

 private:
  bool has_masters_;
};

} // namespace

const UpdateRule* adafactor_rule(const OptimizerOptions& options) {
  static const AdafactorRule kWithMasters(true);
  static const AdafactorRule kWithoutMasters(false);
  if (options.rule != Adafactor::kRule || is_eight_bit(options.state)) {
    return nullptr;
  }
  return options.state == StateType::Fp32 ? &kWithMasters : &kWithoutMasters;
}

} // namespace dt::runtime
