#pragma once

#include <cmath>

#include "offload/kernels/host_kernels.h"

namespace dt::offload {

/// What AdamW's settings come to in one step. Every kernel computes with these numbers, so that all round alike.
struct AdamWFactors {
  [[nodiscard]] static AdamWFactors of(const AdamWRun& run) {
    return {.gradient_factor = static_cast<float>(run.gradient_factor),
            .beta1 = static_cast<float>(run.beta1),
            .beta2 = static_cast<float>(run.beta2),
            .gain1 = static_cast<float>(1 - run.beta1),
            .gain2 = static_cast<float>(1 - run.beta2),
            .eps = static_cast<float>(run.eps),
            .decay = static_cast<float>(1 - (run.lr * run.weight_decay)),
            .step_size = static_cast<float>(run.lr / (1 - std::pow(run.beta1, run.step))),
            .root_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(run.beta2, run.step)))};
  }

  float gradient_factor;
  float beta1;
  float beta2;
  float gain1;
  float gain2;
  float eps;
  float decay;
  float step_size;
  float root_correction;
};

} // namespace dt::offload
