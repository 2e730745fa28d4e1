#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace dt {

namespace runtime {
struct Access;
class EngineImpl;
class ShardedOptimizer;
} // namespace runtime

/// How AdamW's state is stored.
enum class StateType : std::uint8_t {
  /// Exact: fp32 moments and master weights.
  Fp32,
  /// Moments in 8 bits, with a scale for each block.
  EightBit,
  /// The same without masters: a bf16 weight is rounded stochastically.
  EightBitSr
};

/// The settings of one group of parameters. The defaults are those of torch.optim.AdamW.
struct OptimizerOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  /// The last two are the same in all of an optimizer's groups, and are fixed once it is made.
  StateType state = StateType::Fp32;
  std::string rule = "adamw";
};

using AdamW = OptimizerOptions;

struct ParameterGroup {
  std::vector<at::Tensor> parameters;
  OptimizerOptions options;
};

struct StepResult {
  /// The norm of the whole gradient, over all groups and ranks, before clipping.
  double grad_norm = 0;
  /// The gradient was not finite, so no rank changed a weight. In fp16 this is how the loss scale is found.
  bool skipped = false;
};

/// Updates the parameters given to Engine::prepare. A handle: the engine owns the state, and copies share it.
/// Every rank makes the same calls.
class Optimizer {
 public:
  /// Call it after each Engine::backward. It returns nothing until `gradient_accumulation_steps` of them have reached
  /// its parameters; then it clips, updates and clears the gradients. A parameter that got no gradient on any rank is
  /// left alone.
  std::optional<StepResult> step();

  /// Like step(), with however many micro-batches there are, as at the end of an epoch. Each still weighs
  /// 1 / `gradient_accumulation_steps`.
  std::optional<StepResult> step_now();

  /// Discards the gradients gathered since the last step. A step does so itself. Right after a step() that returned
  /// nothing it does nothing, so that the usual loop of backward, step and zero_grad accumulates.
  void zero_grad();

  /// From now on, scales each step's gradient down to this norm where it is larger. Empty, the default, turns it off.
  void set_max_grad_norm(std::optional<double> max_norm);

  [[nodiscard]] std::size_t group_count() const;
  /// A group's live settings: assign to `lr` for a schedule.
  [[nodiscard]] OptimizerOptions& options(std::size_t group = 0);

 private:
  friend class Engine;
  friend struct runtime::Access;
  Optimizer(std::weak_ptr<runtime::EngineImpl> impl, std::weak_ptr<runtime::ShardedOptimizer> sharded);
  [[nodiscard]] std::shared_ptr<runtime::EngineImpl> impl() const;
  [[nodiscard]] runtime::ShardedOptimizer& sharded() const;

  std::weak_ptr<runtime::EngineImpl> impl_;
  std::weak_ptr<runtime::ShardedOptimizer> sharded_; // The engine owns it.
};

} // namespace dt
