#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "dt/optimizer.h"
#include "offload/kernels/host_kernels.h"
#include "offload/range.h"

namespace dt::runtime {

/// One array of an optimizer's state beside the masters, such as a moment, or the scales of a moment's blocks.
struct StateArray {
  const char* name = "";
  at::ScalarType dtype = at::kFloat;
  /// How many weights share an entry. A parameter's last entry may stand for fewer.
  std::int64_t block = 1;
};

/// Note [Passes]
/// A rule sees a run of weights at a time, on whichever rank has it. One that needs sums over more than that asks for
/// passes before its step. A pass shows it all the runs, and it adds each one's part to sums that it has declared:
/// *statistics*, which belong to blocks of one parameter, and *totals*, which belong to the whole optimizer. After each
/// pass the ranks add up their sums of the blocks that a shard's edge cuts, so later passes and the step see whole
/// sums. After the last they add up the totals, from which the rule concludes its *numbers*.
struct Passes {
  /// A rule with passes has scratch.
  int count = 0;
  int totals = 0;
  /// The names of the state that belongs to no parameter. It starts as zeros, and checkpoints hold it.
  std::span<const char* const> numbers;
  /// What a pass reads beside the gradient, so that nothing else comes from a disk. Bit i stands for array i.
  bool reads_weights = false;
  std::uint32_t reads_arrays = 0;
};

/// `width` sums in fp32 for each `block` consecutive weights of a parameter.
struct Statistic {
  const char* name = "";
  std::int64_t block = 1;
  std::int64_t width = 1;
  /// The pass that adds to it.
  int pass = 0;
  /// A running sum starts each step from its last value times UpdateRule::decay(), and checkpoints hold it under its
  /// name. Any other starts from zero.
  bool running = false;
};

/// Elements of a rank's shard that step with the same settings.
struct Segment {
  offload::Range range;
  OptimizerOptions options;
  std::int64_t step = 1;
  /// The first of the bucket's parameters in it. Where parameters have statistics, it has no other.
  std::size_t parameter = 0;
};

/// Whole blocks of a shard that step with the same settings, as flat tensors on one device. The padding between
/// parameters has no gradient, and must stay zero.
struct TensorRun {
  const OptimizerOptions& options;
  /// Steps count from 1.
  std::int64_t step = 1;
  /// The fp32 masters, or the weights themselves if they have none.
  at::Tensor weights;
  /// It is in fp32, unscaled and clipped, unless the rule is fused. Only a rule with scratch may overwrite it.
  at::Tensor gradient;
  /// The entries of each of UpdateRule::arrays().
  std::vector<at::Tensor> arrays;
  /// Each block's index within its parameter, as int32. It is defined if an array has an entry for each block.
  at::Tensor block_indices;
  /// UpdateRule::scratch_count() tensors like the gradient.
  std::vector<at::Tensor> scratch;

  /// A rule with statistics gets runs within one parameter. These are its shape, and the run's elements of it, which
  /// leave out the padding.
  at::IntArrayRef shape;
  offload::Range elements;
  /// Each of UpdateRule::statistics(), with a row for each block that has any of those elements.
  std::vector<at::Tensor> statistics;
  at::Tensor totals;
  /// The rule's numbers before this step, and for step() also as UpdateRule::conclude() has left them.
  std::span<const double> numbers;
  std::span<const double> next_numbers;

  /// A fused rule multiplies the gradient by this factor, and rounds the masters into these weights if they are
  /// defined.
  double gradient_factor = 1;
  at::Tensor rounded;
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
  /// A fused rule's step() is one pass, which takes the gradient in its own type and also writes the 16-bit weights.
  [[nodiscard]] virtual bool is_fused() const { return false; }
  /// A rule with a fused kernel does the same in host memory. Any other is given host tensors in step().
  [[nodiscard]] virtual bool has_host_kernel() const { return false; }
  virtual void step_on_host(offload::HostKernels& /*kernels*/, std::span<const HostRun> /*runs*/) const {}

  /// The next five are for a rule that needs more than a run to step it. See Note [Passes].
  [[nodiscard]] virtual Passes passes() const { return {}; }
  [[nodiscard]] virtual std::vector<Statistic> statistics(at::IntArrayRef /*shape*/) const { return {}; }
  [[nodiscard]] virtual double decay(std::int64_t /*step*/) const { return 0; }
  /// Adds a run's part to the pass's sums, and changes neither weights nor arrays. It must not wait for the device.
  virtual void measure(int /*pass*/, const TensorRun& /*run*/) const {}
  virtual void conclude(std::span<const OptimizerOptions> /*groups*/, std::span<const double> /*totals*/,
                        std::span<double> /*numbers*/) const {}

  /// These two throw InputError for settings that the rule cannot work with, in one group or side by side.
  virtual void check(const OptimizerOptions& options) const;
  virtual void check_together(std::span<const OptimizerOptions> /*groups*/) const {}
  /// Whether weights of this type have fp32 masters. Throws InputError if the rule cannot train them.
  [[nodiscard]] virtual bool keeps_masters(at::ScalarType weights) const { return weights != at::kFloat; }
  [[nodiscard]] virtual std::size_t scratch_count(at::ScalarType /*weights*/) const { return 0; }
  /// The device memory that a step reads and writes for each element, from which a plan models its time.
  [[nodiscard]] virtual double device_bytes_moved() const { return 40; }

 protected:
  /// Throws InputError unless a setting is finite and the condition holds.
  static void require(bool holds, const char* name, double value, const char* range);
};

/// Returns a rule, or null for options that are not for it. Each file of rules/ has one such function.
using RuleKind = const UpdateRule* (*)(const OptimizerOptions& options);
const UpdateRule* adafactor_rule(const OptimizerOptions& options);
const UpdateRule* adamw_rule(const OptimizerOptions& options);
const UpdateRule* adamw_8bit_rule(const OptimizerOptions& options);
const UpdateRule* external_rule(const OptimizerOptions& options);
const UpdateRule* prodigy_rule(const OptimizerOptions& options);

/// The kinds, in the order in which rule_for() asks them.
[[nodiscard]] std::vector<RuleKind>& rule_kinds();

[[nodiscard]] inline bool is_eight_bit(StateType type) {
  return type == StateType::EightBit || type == StateType::EightBitSr;
}

/// Names a rule in a message. AdamW's rules go by their StateType.
[[nodiscard]] std::string rule_name(const OptimizerOptions& options);
/// The rule of an optimizer's groups, whose settings it has checked. Throws InputError unless they all have one rule.
[[nodiscard]] const UpdateRule& rule_for(const std::vector<OptimizerOptions>& groups);

} // namespace dt::runtime
