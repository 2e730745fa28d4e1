#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <span>

namespace dt::comm {

/// Computes `result = scale * (terms[0] + terms[1] + ...)`, added in that order in fp32 and rounded once. A null term
/// is zeros, and `result` may be one of the terms. `dtype` is fp32, bf16 or fp16.
///
/// It makes one pass on the calling thread. LibTorch's operators would make several, allocate to mix types, and start
/// a team of threads beside the compute threads.
void sum_terms(void* result, std::span<const void* const> terms, c10::ScalarType dtype, std::int64_t count,
               float scale);

} // namespace dt::comm
