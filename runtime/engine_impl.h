#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "dt/engine.h"
#include "partition/placement.h"
#include "partition/reducer.h"
#include "partition/weight_fetcher.h"
#include "runtime/autograd/gradient_flow.h"
#include "runtime/autograd/host_activations.h"
#include "runtime/autograd/kept_products.h"
#include "runtime/autograd/loss_scale.h"
#include "runtime/autograd/saved_activations.h"
#include "runtime/interop/exposed_optimizer.h"
#include "runtime/job/trace_file.h"
#include "runtime/optim/sharded_optimizer.h"
#include "runtime/paging/model.h"
#include "runtime/paging/pager.h"
#include "runtime/paging/weight_cache_sizer.h"
#include "runtime/setup.h"
#include "runtime/vocabulary.h"

namespace dt::runtime {

/// Owns the parts of one rank's engine, and calls them in the right order.
class EngineImpl {
 public:
  explicit EngineImpl(const Config& config);
  ~EngineImpl();
  EngineImpl(const EngineImpl&) = delete;
  EngineImpl& operator=(const EngineImpl&) = delete;

  [[nodiscard]] const Config& config() const { return config_; }
  /// Returns the configuration as it was given, before dt's choices were filled in.
  [[nodiscard]] const Config& asked() const { return asked_; }
  [[nodiscard]] std::list<Model>& models() { return models_; }
  [[nodiscard]] const RankContext& rank() const { return rank_; }
  [[nodiscard]] at::ScalarType dtype() const;
  [[nodiscard]] WeightCacheSizer& cache_sizer() { return cache_sizer_; }
  [[nodiscard]] std::list<ShardedOptimizer>& optimizers() { return optimizers_; }
  [[nodiscard]] LossScale& loss_scale() { return loss_scale_; }
  [[nodiscard]] WriteSet& writes() { return writes_; }
  [[nodiscard]] SavedActivations& saved_activations() { return saved_activations_; }
  [[nodiscard]] ProductAllowance& product_allowance() { return product_allowance_; }
  [[nodiscard]] TraceFile& trace() { return trace_; }

  /// Returns the optimizer that trains `groups`, or null if there are none.
  ShardedOptimizer* take_over(const std::vector<TrainedModel>& models, const std::vector<ParameterGroup>& groups);
  void release(const torch::nn::Module& module);

  void expose(ShardedOptimizer& sharded);
  [[nodiscard]] bool is_exposed(const ShardedOptimizer& sharded) const;
  /// Throws InputError for an optimizer that has not been exposed.
  [[nodiscard]] ExposedOptimizer& exposed(const ShardedOptimizer& sharded);

  void backward(const at::Tensor& loss);
  /// See interop::backward.
  bool backward(const std::vector<at::Tensor>& roots, const std::function<void()>& run, double loss_scale,
                bool complete, bool tentative);
  /// Collective. Writes must have been settled.
  [[nodiscard]] StepResult update(ShardedOptimizer& sharded, bool keeps_gradients);
  [[nodiscard]] std::optional<StepResult> step(ShardedOptimizer& sharded, int least_micro_batches);
  [[nodiscard]] double clip_grad_norm(const std::vector<at::Tensor>& parameters, double max_norm);
  void zero_grad(ShardedOptimizer& sharded);
  /// Lets zero_grad() discard a window that a failed micro-batch has left unfinished.
  void give_up_work();

  /// Collective. Afterwards no rank's transfer or update is in flight here, and none will start before the next joint
  /// task.
  void come_to_rest();
  /// Collective, as part of the call that `occasion` names. Makes what each rank has done to paged tensors and to
  /// `.grad()` everyone's, except that a rank that `holds_back` keeps its own for the next time. See Note [Writes].
  void settle_writes(const char* occasion, bool holds_back = false);

  /// A CPU copy of a parameter or buffer, as `dtype`.
  [[nodiscard]] at::Tensor values(const at::Tensor& tensor, at::ScalarType dtype);

 private:
  /// Does what settle_writes() does, in a meeting that also makes each of `riders` the largest of all ranks. Returns
  /// false if the meeting was `tentative`, and has been taken back.
  bool settle(const char* occasion, bool holds_back, std::span<double> riders, bool tentative);
  [[nodiscard]] partition::Sequencer::Callbacks sequencer_callbacks();
  ShardedOptimizer& train(Model& model, std::vector<OptimizerOptions> groups);
  [[nodiscard]] offload::Answer give_way(std::int64_t bytes);
  void wait_for_homes();
  void resize_buffers();
  void manage_alone(ModelInventory inventory);
  void end_training(Model& model);
  /// Grows whenever a managed weight is used for training, or memory is refused.
  [[nodiscard]] std::int64_t attempts() const;

  int exceptions_at_start_;
  Config asked_;
  std::unique_ptr<Platform> platform_;
  comm::World world_;
  offload::Device device_;
  Config config_;
  partition::Placement placement_;
  offload::Memory memory_;
  std::unique_ptr<comm::Communicator> communicator_;
  offload::Timeline timeline_;
  offload::HostWorker worker_;
  std::optional<partition::Sequencer> sequencer_;
  RankContext rank_;

  WriteSet writes_;
  std::list<Model> models_;
  int next_bucket_id_ = 0;
  /// Buckets of one rank alone are numbered apart from those on whose numbers the ranks agree.
  int next_lone_bucket_id_ = 1 << 28;
  partition::WeightFetcher fetcher_;
  Pager pager_;
  WeightCacheSizer cache_sizer_;
  partition::Reducer reducer_;
  std::list<ShardedOptimizer> optimizers_;
  GradientFlow flow_;
  LossScale loss_scale_;
  std::list<ExposedOptimizer> exposed_;
  TraceFile trace_;
  HostActivations activations_;
  SavedActivations saved_activations_;
  ProductAllowance product_allowance_;
  std::thread::id own_thread_ = std::this_thread::get_id();
  std::optional<offload::Relief> relief_;
  offload::HostWorker::Job last_update_ = 0;
  std::int64_t attempts_at_rest_ = 0;
};

} // namespace dt::runtime
