#pragma once

#include "runtime/optim/update_rule.h"

namespace dt::runtime {

/// torch.optim.AdamW with fp32 moments. The 8-bit rule builds on it.
class AdamWRule : public UpdateRule {
 public:
  [[nodiscard]] std::vector<StateArray> arrays() const override { return {{"exp_avg"}, {"exp_avg_sq"}}; }
  void step(const TensorRun& run) const override;
  [[nodiscard]] bool has_host_kernel() const final { return true; }
  void step_on_host(offload::HostKernels& kernels, std::span<const HostRun> runs) const final;

 protected:
  /// Tells the kernel where the run's moments are.
  virtual void point_at_moments(const HostRun& run, offload::AdamWRun& fused) const;
};

/// The rule with 8-bit moments. Without masters, bf16 weights are rounded stochastically. A step on the device is one
/// kernel if `fused`, for which a GPU needs a build with nvcc, and otherwise dozens of LibTorch's operators.
[[nodiscard]] const UpdateRule& coded_adamw_rule(bool has_masters, bool fused);

} // namespace dt::runtime
