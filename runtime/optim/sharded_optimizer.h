#pragma once

#include <cstddef>
#include <deque>
#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "dt/engine.h"
#include "runtime/optim/trained_bucket.h"
#include "runtime/paging/module_tensors.h"
#include "runtime/paging/pager.h"
#include "runtime/policy.h"
#include "runtime/rank_context.h"
#include "runtime/reducer.h"

namespace dt::runtime {

struct NamedModel {
  std::vector<NamedTensor> parameters;
  std::vector<NamedTensor> buffers;
};

/// The buckets behind one Optimizer, and its step.
class ShardedOptimizer {
 public:
  ShardedOptimizer(const RankContext& rank, Pager& pager, Reducer& reducer, std::vector<AdamW> groups,
                   std::unique_ptr<StateTier> tier);
  ~ShardedOptimizer();
  ShardedOptimizer(const ShardedOptimizer&) = delete;
  ShardedOptimizer& operator=(const ShardedOptimizer&) = delete;

  /// Expires with the set.
  [[nodiscard]] std::weak_ptr<ShardedOptimizer> handle() const { return self_; }

  /// `groups` has an entry for each of the bucket's parameters.
  void add(Bucket& bucket, const std::vector<std::size_t>& groups, bool accumulate_locally);

  /// Keeps the names under which a checkpoint holds the models' tensors.
  void remember(const std::vector<TrainedModel>& models);
  [[nodiscard]] const std::vector<NamedModel>& models() const { return models_; }
  /// Where valid, the end of the last checkpoint that was begun. The destructor waits for it.
  [[nodiscard]] std::shared_future<void>& saving() { return saving_; }
  void await_saved() const;

  /// Joint. This rank's part of those buckets' gradients, which carry the loss scale.
  [[nodiscard]] double own_sum_of_squares(const std::vector<TrainedBucket*>& chosen);
  /// Collective. The update itself may still be running when it returns.
  [[nodiscard]] StepResult step();
  void zero_grad();

  [[nodiscard]] AccumulationWindow& window() { return window_; }
  /// Steps in a row that were skipped although the loss scale could fall no further.
  [[nodiscard]] int& hopeless_steps() { return hopeless_steps_; }
  [[nodiscard]] std::deque<TrainedBucket>& buckets() { return buckets_; }
  [[nodiscard]] std::vector<AdamW>& groups() { return groups_; }
  void set_max_grad_norm(std::optional<double> max_norm) { max_grad_norm_ = max_norm; }

 private:
  [[nodiscard]] std::vector<Segment> advance(TrainedBucket& trained) const;

  std::shared_ptr<ShardedOptimizer> self_{this, [](ShardedOptimizer*) {}};
  RankContext rank_;
  Pager& pager_;
  Reducer& reducer_;
  std::vector<AdamW> groups_;
  StateType state_type_;
  std::vector<NamedModel> models_;
  std::optional<double> max_grad_norm_;
  std::shared_future<void> saving_;
  AccumulationWindow window_;
  int hopeless_steps_ = 0;
  std::unique_ptr<StateTier> tier_;
  std::deque<TrainedBucket> buckets_;
};

/// What torch.nn.utils.clip_grad_norm_ multiplies a gradient by.
[[nodiscard]] double clip_factor(double norm, double max_norm);

/// Throws InputError for a setting that torch.optim.AdamW would refuse.
void check(const AdamW& options);

} // namespace dt::runtime
