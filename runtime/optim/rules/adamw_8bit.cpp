// AdamW with its moments in 8 bits; see Note [8-bit moments]. On the device a step is dt's fused kernel. For a build
// without nvcc, the coding is also written here in LibTorch's operators, and rounds as the kernels do. There tensors
// have one row for each block, and nothing waits for the device or allocates more than one row.

#include <ATen/ops/add.h>
#include <ATen/ops/amax.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/sign.h>

#include <array>

#include "dt/errors.h"
#include "offload/fused_update.h"
#include "offload/kernels/moment_codes.h"
#include "offload/range.h"
#include "runtime/optim/rules/adamw.h"

namespace dt::runtime {
namespace {

namespace codes = offload::codes;

static_assert(offload::kAlignment == codes::kBlock, "no block may span two parameters or two ranks");

struct CodedMoment {
  /// It is Mean or Square.
  codes::Rounded kind;
  at::Tensor codes;
  /// The scales are one column.
  at::Tensor scales;
};

struct StochasticRounding {
  std::int64_t step = 1;
  /// One column with each block's index within its parameter.
  at::Tensor blocks;
  at::Tensor scratch;

  /// These two overwrite their fp32 `values`.
  void encode(const at::Tensor& values, const CodedMoment& moment) const;
  void to_bf16(const at::Tensor& values, const at::Tensor& weights) const;
  void add_noise(const at::Tensor& bits, codes::Rounded kind, int dropped, std::int32_t addend) const;
};

bool is_mean(const CodedMoment& moment) {
  return moment.kind == codes::Rounded::Mean;
}

std::int32_t base_of(const CodedMoment& moment) {
  return is_mean(moment) ? codes::kMeanBase : codes::kSquareBase;
}

/// LibTorch has no arithmetic on uint32, but its int32 wraps alike.
std::int32_t as_signed(std::uint32_t word) {
  return static_cast<std::int32_t>(word);
}

void decode(const CodedMoment& moment, const at::Tensor& values) {
  const at::Tensor bits = values.view(at::kInt).copy_(moment.codes);
  (is_mean(moment) ? bits.abs_() : bits).add_(base_of(moment)).mul_(1 << codes::kDroppedBits);
  if (is_mean(moment)) {
    values.sub_(codes::kMeanOffset).copysign_(moment.codes);
  }
  values.mul_(moment.scales);
}

void StochasticRounding::encode(const at::Tensor& values, const CodedMoment& moment) const {
  if (is_mean(moment)) {
    at::Tensor signs = scratch;
    moment.codes.copy_(at::sign_out(signs, values));
    values.abs_();
  }
  at::Tensor scales = moment.scales;
  at::amax_out(scales, values, 1, /*keepdim=*/true).clamp_(codes::kLeastScale, codes::kLargestScale);
  values.div_(scales);
  (is_mean(moment) ? values.add_(codes::kMeanOffset) : values).clamp_(codes::kLeastSquare, 1);
  const at::Tensor bits = values.view(at::kInt);
  add_noise(bits, moment.kind, codes::kDroppedBits, -(base_of(moment) << codes::kDroppedBits));
  bits.bitwise_right_shift_(codes::kDroppedBits);
  moment.codes.copy_(is_mean(moment) ? bits.mul_(moment.codes) : bits);
}

void StochasticRounding::to_bf16(const at::Tensor& values, const at::Tensor& weights) const {
  // Noise would carry CUDA's NaN, whose bits are all set but the sign, over to zero.
  const at::Tensor bits = values.view(at::kInt).clamp_max_(0x7FFF0000);
  add_noise(bits, codes::Rounded::Weight, codes::kDroppedWeightBits, 0);
  bits.bitwise_and_(-(1 << codes::kDroppedWeightBits));
  weights.copy_(values);
}

void StochasticRounding::add_noise(const at::Tensor& bits, codes::Rounded kind, int dropped,
                                   std::int32_t addend) const {
  const codes::Noise noise(kind, step);
  // The shift is arithmetic. With the top bit flipped before it, it gives the unsigned result less half its range.
  const at::Tensor row = at::arange(codes::kBlock, blocks.options())
                             .mul_(as_signed(noise.slope))
                             .add_(as_signed(noise.offset ^ (1U << 31)));
  at::Tensor draws = scratch.view(at::kInt);
  at::add_out(draws, row, blocks, as_signed(noise.slope * static_cast<std::uint32_t>(codes::kBlock)));
  bits.add_(draws.bitwise_right_shift_(32 - dropped).add_(addend + (1 << (dropped - 1))));
}

class CodedAdamWRule final : public AdamWRule {
 public:
  CodedAdamWRule(bool has_masters, bool fused) : has_masters_(has_masters), fused_(fused) {}

  [[nodiscard]] std::vector<StateArray> arrays() const override {
    return {{"exp_avg", at::kChar},
            {"exp_avg_sq", at::kByte},
            {"exp_avg_scale", at::kFloat, codes::kBlock},
            {"exp_avg_sq_scale", at::kFloat, codes::kBlock}};
  }

  [[nodiscard]] bool keeps_masters(at::ScalarType weights) const override {
    if (!has_masters_ && weights == at::kHalf) {
      throw InputError(
          "the optimizer state 8bit_sr rounds bf16 weights, but these are fp16. Pass --mixed_precision bf16, or "
          "--optimizer_state 8bit.");
    }
    return has_masters_ && weights != at::kFloat;
  }

  [[nodiscard]] bool is_fused() const override { return fused_; }

  /// The operators' scratch holds the decoded moments, and then the weights in fp32 if they have no masters.
  [[nodiscard]] std::size_t scratch_count(at::ScalarType weights) const override {
    if (fused_) {
      return 0;
    }
    return has_masters_ || weights == at::kFloat ? 2 : 3;
  }

  /// The kernel reads at most 4 bytes of gradient, and reads and writes 2 of codes and 2 of weights. Masters add 6.
  [[nodiscard]] double device_bytes_moved() const override {
    const double in_one_pass = has_masters_ ? 18 : 12;
    return fused_ ? in_one_pass : 307;
  }

  void step(const TensorRun& run) const override { fused_ ? step_in_one_kernel(run) : step_with_operators(run); }

 private:
  static void step_in_one_kernel(const TensorRun& run) {
    offload::fused_adamw_8bit({.weights = run.weights,
                               .rounded = run.rounded,
                               .gradient = run.gradient,
                               .exp_avg = run.arrays[0],
                               .exp_avg_sq = run.arrays[1],
                               .exp_avg_scale = run.arrays[2],
                               .exp_avg_sq_scale = run.arrays[3],
                               .block_indices = run.block_indices},
                              {.gradient_factor = run.gradient_factor,
                               .lr = run.options.lr,
                               .beta1 = run.options.beta1,
                               .beta2 = run.options.beta2,
                               .eps = run.options.eps,
                               .weight_decay = run.options.weight_decay,
                               .step = run.step});
  }

  void step_with_operators(const TensorRun& run) const {
    const auto rows = [](const at::Tensor& flat) { return flat.view({-1, codes::kBlock}); };
    const CodedMoment coded_mean{codes::Rounded::Mean, rows(run.arrays[0]), run.arrays[2].unsqueeze(1)};
    const CodedMoment coded_square{codes::Rounded::Square, rows(run.arrays[1]), run.arrays[3].unsqueeze(1)};
    const at::Tensor mean = rows(run.scratch[0]);
    const at::Tensor square = rows(run.scratch[1]);
    decode(coded_mean, mean);
    decode(coded_square, square);

    const bool exact = run.weights.scalar_type() == at::kFloat;
    const at::Tensor masters = rows(exact ? run.weights : run.scratch[2].copy_(run.weights));
    AdamWRule::step({run.options, run.step, masters, rows(run.gradient), {mean, square}});

    const StochasticRounding rounding{run.step, run.block_indices.unsqueeze(1), rows(run.gradient)};
    rounding.encode(mean, coded_mean);
    rounding.encode(square, coded_square);
    if (!exact) {
      rounding.to_bf16(masters, rows(run.weights));
    }
  }

  void point_at_moments(const HostRun& run, offload::AdamWRun& fused) const override {
    fused.master.count = offload::round_up(run.master.count, codes::kBlock); // The padding is zeros, and stays so.
    fused.coded = {.exp_avg = static_cast<std::int8_t*>(run.arrays[0]),
                   .exp_avg_sq = static_cast<std::uint8_t*>(run.arrays[1]),
                   .exp_avg_scale = static_cast<float*>(run.arrays[2]),
                   .exp_avg_sq_scale = static_cast<float*>(run.arrays[3]),
                   .first = run.first};
  }

  bool has_masters_;
  bool fused_;
};

} // namespace

const UpdateRule& coded_adamw_rule(bool has_masters, bool fused) {
  static const std::array<CodedAdamWRule, 4> kRules{{{false, false}, {false, true}, {true, false}, {true, true}}};
  return kRules.at((has_masters ? 2 : 0) + (fused ? 1 : 0));
}

const UpdateRule* adamw_8bit_rule(const OptimizerOptions& options) {
  if (options.rule != "adamw" || !is_eight_bit(options.state)) {
    return nullptr;
  }
  return &coded_adamw_rule(options.state == StateType::EightBit, offload::has_fused_gpu_kernel());
}

} // namespace dt::runtime
