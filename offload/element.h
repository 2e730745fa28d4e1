#pragma once

#include <c10/core/ScalarType.h>

#include "offload/kernels/host_kernels.h"

namespace dt::offload {

/// The kernels' name for fp32, bf16 or fp16.
[[nodiscard]] inline Element element_of(c10::ScalarType dtype) {
  if (dtype == c10::kBFloat16) {
    return Element::Bf16;
  }
  return dtype == c10::kHalf ? Element::Fp16 : Element::Fp32;
}

} // namespace dt::offload
