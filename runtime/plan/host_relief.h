#pragma once

#include "runtime/plan/search.h"

namespace dt::runtime {

/// Where the GPU would wait for the host's update or for its sums, plans the same layout again with a share of the
/// update on the GPU and a longer queue of gradients. Returns whichever of the two verdicts is the better.
[[nodiscard]] Verdict relieve_host(const Question& question, const Verdict& verdict, const Stage& stage);

} // namespace dt::runtime
