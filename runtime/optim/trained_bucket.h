#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/optim/optimizer_state.h"

namespace dt::runtime {

/// A bucket as its optimizer has it.
struct TrainedBucket : partition::GradientBucket {
  struct Member {
    std::size_t group = 0;
    std::int64_t steps = 0;
    /// This rank has had a gradient for the parameter since the last step.
    bool touched = false;
  };

  /// It is the gradient's home too.
  std::unique_ptr<OptimizerState> state;
  /// There is one for each of the bucket's parameters.
  std::vector<Member> members;
  /// The factor by which Engine::clip_grad_norm has scaled the gradient.
  double clip = 1;
};

} // namespace dt::runtime
