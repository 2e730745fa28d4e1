#pragma once

#include <cstddef>
#include <deque>
#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "dt/engine.h"
#include "partition/placement.h"
#include "partition/reducer.h"
#include "runtime/optim/trained_bucket.h"
#include "runtime/paging/module_tensors.h"
#include "runtime/paging/pager.h"
#include "runtime/vocabulary.h"

namespace dt::runtime {

struct NamedModel {
  std::vector<NamedTensor> parameters;
  std::vector<NamedTensor> buffers;
};

/// The buckets behind one Optimizer, and its step.
class ShardedOptimizer {
 public:
  ShardedOptimizer(const RankContext& rank, Pager& pager, partition::Reducer& reducer,
                   std::vector<OptimizerOptions> groups, std::unique_ptr<StateTier> tier, bool updates_in_backward);
  ~ShardedOptimizer();
  ShardedOptimizer(const ShardedOptimizer&) = delete;
  ShardedOptimizer& operator=(const ShardedOptimizer&) = delete;

  /// The handle expires with the optimizer.
  [[nodiscard]] std::weak_ptr<ShardedOptimizer> handle() const { return self_; }

  /// `groups` has an entry for each of the bucket's parameters.
  void add(Bucket& bucket, const std::vector<std::size_t>& groups, bool accumulate_locally);

  /// Keeps the names under which a checkpoint holds the models' tensors.
  void remember(const std::vector<TrainedModel>& models);
  [[nodiscard]] const std::vector<NamedModel>& models() const { return models_; }
  /// The future, if it is valid, is ready once the last checkpoint has ended. The destructor waits for it.
  [[nodiscard]] std::shared_future<void>& saving() { return saving_; }
  void await_saved() const;

  /// Joint. This rank's part of those buckets' gradients, which carry the loss scale.
  [[nodiscard]] double own_sum_of_squares(const std::vector<TrainedBucket*>& chosen);
  /// Collective. The update itself may still be running when it returns.
  [[nodiscard]] StepResult step(bool keeps_gradients);
  void zero_grad();

  /// These two enclose each backward, where that updates. See Note [Updates in backward].
  void before_backward(bool loss_is_finite);
  void after_backward(bool failed);
  /// Throws InputError if an update in backward has left the weights as no step would.
  void check_weights() const;
  /// Throws InputError if backward has already applied the gradients that zero_grad() is to discard.
  void check_discardable() const;
  /// All weights and state are about to be replaced.
  void expect_restore() { progress_ = Progress::None; }

  [[nodiscard]] partition::AccumulationWindow& window() { return window_; }
  /// Steps in a row that were skipped although the loss scale could fall no further.
  [[nodiscard]] int& hopeless_steps() { return hopeless_steps_; }
  [[nodiscard]] std::deque<TrainedBucket>& buckets() { return buckets_; }
  [[nodiscard]] std::vector<OptimizerOptions>& groups() { return groups_; }
  [[nodiscard]] const UpdateRule& rule() const { return rule_; }
  /// The rule's state that belongs to no parameter, in the order of Passes::numbers.
  [[nodiscard]] std::vector<double>& numbers() { return numbers_; }
  /// Throws InputError if the program has given a group settings that the rule cannot work with.
  void check_groups() const;
  /// Whether the program steps it with code of its own.
  [[nodiscard]] bool is_external() const;
  void set_max_grad_norm(std::optional<double> max_norm);
  /// Throws InputError if backward updates.
  void check_clipping() const;

 private:
  class UpdatingSink;
  /// What backward has done to the weights since the last step.
  enum class Progress : std::uint8_t { None, Skipped, Updated, Spoilt };

  [[nodiscard]] offload::Fence update_early(TrainedBucket& trained, const at::Tensor& reduced);
  [[nodiscard]] StepResult end_early_step();
  /// Evicts the bucket for its update, unless that can keep the device's copy up to date. Returns that copy.
  [[nodiscard]] at::Tensor withdraw(TrainedBucket& trained) const;
  [[nodiscard]] offload::Fences readers() const;
  [[nodiscard]] std::vector<Segment> advance(TrainedBucket& trained) const;

  std::shared_ptr<ShardedOptimizer> self_{this, [](ShardedOptimizer*) {}};
  RankContext rank_;
  Pager& pager_;
  partition::Reducer& reducer_;
  std::vector<OptimizerOptions> groups_;
  const UpdateRule& rule_;
  std::string rule_name_;
  std::vector<double> numbers_;
  std::vector<NamedModel> models_;
  std::optional<double> max_grad_norm_;
  std::shared_future<void> saving_;
  partition::AccumulationWindow window_;
  int hopeless_steps_ = 0;
  std::unique_ptr<StateTier> tier_;
  bool updates_in_backward_;
  Progress progress_ = Progress::None;
  std::vector<std::unique_ptr<UpdatingSink>> sinks_;
  std::deque<TrainedBucket> buckets_;
};

/// What torch.nn.utils.clip_grad_norm_ multiplies a gradient by.
[[nodiscard]] double clip_factor(double norm, double max_norm);

} // namespace dt::runtime
