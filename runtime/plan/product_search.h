#pragma once

#include "runtime/plan/search.h"

namespace dt::runtime {

/// Recomputation need not be all or nothing. Returns the verdict with an allowance for kept products, out of the memory
/// and the link's time that it leaves over, if a rehearsal shows that to be faster.
[[nodiscard]] Verdict keep_products(const Question& question, const Verdict& verdict, const Stage& stage);

} // namespace dt::runtime
