#include "runtime/autograd/loss_scale.h"

#include <algorithm>
#include <string>

#include "dt/errors.h"

namespace dt::runtime {
namespace {

constexpr int kGrowthInterval = 2000;
constexpr int kMostHopelessSteps = 10;

} // namespace

void LossScale::observe(bool finite, double used, int& hopeless_in_a_row) {
  if (finite) {
    hopeless_in_a_row = 0;
    if (dynamic_ && ++finite_in_a_row_ == kGrowthInterval) {
      value_ *= 2;
      finite_in_a_row_ = 0;
    }
    return;
  }
  finite_in_a_row_ = 0;
  // From `used`, so that two optimizers that see the same overflow halve it once.
  value_ = std::min(value_, std::max(used / 2, 1.0));
  if (used <= 1 && ++hopeless_in_a_row >= kMostHopelessSteps) {
    throw NonFiniteGradient(
        "the gradient was not finite on " + std::to_string(kMostHopelessSteps) + " steps in a row" +
        (dynamic_ ? ", even with the loss scale down to 1, so the model or the loss overflows fp16 itself. Pass "
                    "--mixed_precision bf16, or lower the learning rate."
                  : ". No weight was changed by them. Look for NaN or infinity in the data and the loss, or lower the "
                    "learning rate."));
  }
}

} // namespace dt::runtime
