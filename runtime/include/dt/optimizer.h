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

/// How an optimizer's state is stored. Every rule has Fp32. The 8-bit types are AdamW's, and Fp32Sr is Adafactor's.
enum class StateType : std::uint8_t {
  /// Exact: fp32 moments and master weights.
  Fp32,
  /// Moments in 8 bits, with a scale for each block.
  EightBit,
  /// The same without masters: a bf16 weight is rounded stochastically.
  EightBitSr,
  /// The state is in fp32, and there are no masters: a bf16 weight is rounded stochastically.
  Fp32Sr
};

/// The settings that only Prodigy has, with the names and the defaults of the package prodigyopt.
struct ProdigyOptions {
  /// The decay of the sums from which the step size is found. Without it, the root of `beta2`.
  std::optional<double> beta3 = std::nullopt;
  /// Weights decay as in AdamW. Otherwise the decay is added to the gradient.
  bool decouple = true;
  bool use_bias_correction = false;
  /// Keeps a learning rate that is still warming up from inflating the step size.
  bool safeguard_warmup = false;
  /// The first step size.
  double d0 = 1e-6;
  /// Multiplies each later estimate of it.
  double d_coef = 1;

  bool operator==(const ProdigyOptions&) const = default;
};

/// The settings of one group of parameters. The defaults are those of torch.optim.AdamW. Adafactor and Prodigy below
/// convert to it.
struct OptimizerOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 1e-2;
  /// These two are the same in all of an optimizer's groups, and are fixed once it is made.
  StateType state = StateType::Fp32;
  std::string rule = "adamw";
  ProdigyOptions prodigy = {};
};

using AdamW = OptimizerOptions;

/// transformers' Adafactor with `scale_parameter=False` and `relative_step=False`. It keeps a second moment for each
/// row and each column of a matrix, and no momentum.
struct Adafactor {
  static constexpr const char* kRule = "adafactor";

  double lr = 1e-3;
  /// It is added to each squared gradient.
  double eps = 1e-30;
  double weight_decay = 0;
  /// It is Fp32 or Fp32Sr.
  StateType state = StateType::Fp32;

  operator OptimizerOptions() const { // NOLINT(google-explicit-constructor): it is given wherever AdamW is.
    return {.lr = lr, .beta1 = 0, .beta2 = 0, .eps = eps, .weight_decay = weight_decay, .state = state, .rule = kRule};
  }
};

/// prodigyopt's Prodigy, which finds its own step size and multiplies it by `lr`. An optimizer's groups may differ only
/// in `eps` and `weight_decay`, and by an `lr` of 0, which freezes a group.
struct Prodigy {
  static constexpr const char* kRule = "prodigy";

  double lr = 1;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  ProdigyOptions prodigy = {};

  operator OptimizerOptions() const { // NOLINT(google-explicit-constructor): it is given wherever AdamW is.
    return {lr, beta1, beta2, eps, weight_decay, StateType::Fp32, kRule, prodigy};
  }
};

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
