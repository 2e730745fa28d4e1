#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "dt/optimizer.h"
#include "offload/kernels/host_kernels.h"

namespace dt::runtime {

/// One array of an optimizer's state beside the masters, such as a moment, or the scales of a moment's blocks.
struct StateArray {
  const char* name = "";
  at::ScalarType dtype = at::kFloat;
  /// How many weights share an entry. A parameter's last entry may stand for fewer.
  std::int64_t block = 1;
};

/// Whole blocks of a shard that step with the same settings, as flat tensors on one device. The padding between
/// parameters has no gradient, and must stay zero.
struct TensorRun {
  const OptimizerOptions& options;
  /// Steps count from 1.
  std::int64_t step = 1;
  /// The fp32 masters, or the weights themselves if they have none.
  at::Tensor weights;
  /// It is in fp32, unscaled and clipped. Only a rule with scratch may overwrite it.
  at::Tensor gradient;
  /// The entries of each of UpdateRule::arrays().
  std::vector<at::Tensor> arrays;
  /// Each block's index within its parameter, as int32. It is defined if an array has an entry for each block.
  at::Tensor block_indices;
  /// UpdateRule::scratch_count() tensors like the gradient.
  std::vector<at::Tensor> scratch;
};

/// Elements of one parameter in host memory, as the host's kernels take them.
struct HostRun {
  const OptimizerOptions& options;
  std::int64_t step = 1;
  /// The index of the first element within its parameter.
  std::int64_t first = 0;
  offload::MasterWeights master;
  void* gradient = nullptr;
  at::ScalarType gradient_type = at::kFloat;
  /// The factor that unscales and clips the gradient.
  double gradient_factor = 1;
  c10::SmallVector<void*, 4> arrays;
};

/// An optimizer's state arrays and its step. A rule has no state of its own, and knows nothing of ranks or homes.
class UpdateRule {
 public:
  virtual ~UpdateRule() = default;

  /// The arrays start as zeros, and checkpoints hold them under their names.
  [[nodiscard]] virtual std::vector<StateArray> arrays() const = 0;
  /// Updates the weights and the arrays with LibTorch's operators. It must not wait for the device.
  virtual void step(const TensorRun& run) const = 0;
  /// Does the same in host memory. A rule with a fused kernel overrides it; the default calls step().
  virtual void step_on_host(offload::HostKernels& kernels, std::span<const HostRun> runs) const;

  /// Throws InputError for settings that the rule cannot work with.
  virtual void check(const OptimizerOptions& options) const;
  /// Whether weights of this type have fp32 masters. Throws InputError if the rule cannot train them.
  [[nodiscard]] virtual bool keeps_masters(at::ScalarType weights) const { return weights != at::kFloat; }
  [[nodiscard]] virtual std::size_t scratch_count(at::ScalarType /*weights*/) const { return 0; }
  /// The device memory that step() reads and writes for each element, from which a plan models its time.
  [[nodiscard]] virtual double device_bytes_moved() const { return 40; }
};

/// Returns a rule, or null for options that are not for it. Each file of rules/ has one such function.
using RuleKind = const UpdateRule* (*)(const OptimizerOptions& options);
const UpdateRule* adamw_rule(const OptimizerOptions& options);
const UpdateRule* adamw_8bit_rule(const OptimizerOptions& options);
const UpdateRule* external_rule(const OptimizerOptions& options);

/// The kinds, in the order in which rule_for() asks them.
[[nodiscard]] std::vector<RuleKind>& rule_kinds();

/// Names a rule in a message. AdamW's rules go by their StateType.
[[nodiscard]] std::string rule_name(const OptimizerOptions& options);
/// The rule of an optimizer's groups, whose settings it has checked. Throws InputError unless they all have one rule.
[[nodiscard]] const UpdateRule& rule_for(const std::vector<OptimizerOptions>& groups);

} // namespace dt::runtime
