#include "runtime/optim/coded_update.h"

#include <ATen/ops/add.h>
#include <ATen/ops/amax.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/sign.h>

namespace dt::runtime {
namespace {

namespace codes = offload::codes;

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

} // namespace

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

} // namespace dt::runtime
