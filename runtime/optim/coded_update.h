#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "offload/kernels/moment_codes.h"

// Note [8-bit moments] in LibTorch's operators, for any device. Tensors have one row for each block. Nothing here waits
// for the device, or allocates more than one row.

namespace dt::runtime {

struct CodedMoment {
  /// Mean or Square.
  offload::codes::Rounded kind;
  at::Tensor codes;
  /// One column.
  at::Tensor scales;
};

void decode(const CodedMoment& moment, const at::Tensor& values);

/// Rounds as the host's kernels do at one step.
struct StochasticRounding {
  std::int64_t step = 1;
  /// One column of int32: each block's index within its parameter.
  at::Tensor blocks;
  /// Like the values.
  at::Tensor scratch;

  /// Both overwrite their fp32 `values`.
  void encode(const at::Tensor& values, const CodedMoment& moment) const;
  void to_bf16(const at::Tensor& values, const at::Tensor& weights) const;

 private:
  void add_noise(const at::Tensor& bits, offload::codes::Rounded kind, int dropped, std::int32_t addend) const;
};

} // namespace dt::runtime
