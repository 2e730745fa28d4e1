#include "runtime/optim/rules/adamw.h"

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/full.h>

#include "offload/element.h"

namespace dt::runtime {

void AdamWRule::step(const TensorRun& run) const {
  const OptimizerOptions& options = run.options;
  at::_fused_adamw_({run.weights}, {run.gradient}, {run.arrays[0]}, {run.arrays[1]}, {},
                    {at::full({}, run.step, run.weights.options())}, options.lr, options.beta1, options.beta2,
                    options.weight_decay, options.eps, /*amsgrad=*/false, /*maximize=*/false);
}

void AdamWRule::step_on_host(offload::HostKernels& kernels, std::span<const HostRun> runs) const {
  std::vector<offload::AdamWRun> fused;
  for (const HostRun& run : runs) {
    fused.push_back({.master = run.master,
                     .gradient = run.gradient,
                     .gradient_element = offload::element_of(run.gradient_type),
                     .gradient_factor = run.gradient_factor,
                     .lr = run.options.lr,
                     .beta1 = run.options.beta1,
                     .beta2 = run.options.beta2,
                     .eps = run.options.eps,
                     .weight_decay = run.options.weight_decay,
                     .step = run.step});
    point_at_moments(run, fused.back());
  }
  kernels.adamw(fused);
}

void AdamWRule::point_at_moments(const HostRun& run, offload::AdamWRun& fused) const {
  fused.exp_avg = static_cast<float*>(run.arrays[0]);
  fused.exp_avg_sq = static_cast<float*>(run.arrays[1]);
}

const UpdateRule* adamw_rule(const OptimizerOptions& options) {
  static const AdamWRule kRule;
  return options.rule == "adamw" && options.state == StateType::Fp32 ? &kRule : nullptr;
}

} // namespace dt::runtime
