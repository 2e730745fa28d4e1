#include "runtime/engine_impl.h"

#include <ATen/Context.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <exception>
#include <optional>
#include <unordered_set>
#include <utility>

#include "dt/errors.h"
#include "dt/run.h"
#include "runtime/job/memory_note.h"
#include "runtime/optim/disk_state.h"
#include "runtime/paging/module_tensors.h"

namespace dt::runtime {

EngineImpl::EngineImpl(const Config& config)
    : exceptions_at_start_(std::uncaught_exceptions()),
      asked_(adopt(config)),
      platform_(platform_chooser()()),
      world_(platform_->open_world()),
      device_(platform_->open_backend(config, world_)),
      config_(resolve(config, *platform_, device_.backend())),
      placement_(partition::placement_for(config_, world_.size(), world_.local_size())),
      memory_(device_,
              memory_options(asked_, config_, world_, *platform_, [this] { return saved_activations_.is_used(); })),
      communicator_(comm::connect(world_, device_.id())),
      timeline_(device_),
      worker_(device_.clock()),
      rank_{world_,
            *communicator_,
            sequencer_.emplace(world_, sequencer_callbacks(), std::chrono::seconds(config_.stall_timeout)),
            device_,
            memory_,
            worker_,
            timeline_},
      writes_(rank_, placement_.bucket_size, {[this] { wait_for_homes(); }, [this] { fetcher_.forget_values(); }}),
      fetcher_(rank_, placement_.bucket_size),
      pager_(rank_, fetcher_, writes_, placement_.bucket_size),
      cache_sizer_(rank_, pager_, config_.weight_cache),
      reducer_(rank_, config_.gradient_accumulation_steps),
      flow_(rank_, reducer_),
      loss_scale_(config_.mixed_precision == Precision::Fp16),
      trace_(rank_, config_.trace),
      activations_(rank_, config_.offload_activation_device),
      saved_activations_(rank_, activations_, asked_.offload_activation_device) {
  // A new thread's device is the first GPU, where LibTorch would open a context for every rank.
  const auto adopt_device = [this] { device_.make_current(); };
  worker_.post(adopt_device);
  rank_.sequencer.together(fmt::format("starting an engine on {} with stage {}, optimizer offload {}, weight offload "
                                       "{}, type {}, {} accumulation steps "
                                       "and buckets of {} bytes",
                                       c10::DeviceTypeName(device_.id().type(), true), config_.zero_stage.value_or(0),
                                       placement_.update_on_host, placement_.frozen.tier == offload::Tier::Host,
                                       toString(dtype()), config_.gradient_accumulation_steps, placement_.bucket_size),
                           [&] {
                             adopt_device();
                             communicator_->choose_order(/*needs_rank_order=*/config_.deterministic);
                           });
  if (world_.size() > 1 && config_.device == DeviceKind::Cuda) { // Only there can it be a slower fallback.
    say_once(world_, "the ranks communicate over " + communicator_->description());
  }
  if (platform_->gives_way()) {
    relief_.emplace([this](std::int64_t bytes) { return give_way(bytes); });
  }
}

partition::Sequencer::Callbacks EngineImpl::sequencer_callbacks() {
  return {.serve = [this](std::int64_t key) { fetcher_.serve(key); },
          .check = [this] { communicator_->check(); },
          .before_meeting =
              [this](const std::string& name) {
                auto span = timeline_.span(offload::Lane::HostWait, "meeting for " + name);
                flow_.conclude();
                return span;
              }};
}

// See Note [Memory gives way]. Freeing the cache waits for the engine's own threads, so those cannot ask for it.
offload::Answer EngineImpl::give_way(std::int64_t bytes) {
  const bool in_backward = torch::autograd::get_current_graph_task_id() >= 0;
  if (std::this_thread::get_id() != own_thread_ && !in_backward) {
    return offload::Answer::NothingLeft;
  }
  product_allowance_.revoke();
  const offload::Answer answer = cache_sizer_.give_way(in_backward);
  const bool goes_on = answer == offload::Answer::NothingLeft && bytes > 0;
  return goes_on && saved_activations_.give_way(bytes) ? offload::Answer::Freed : answer;
}

// The threads stop first and the device second; only then may the memory that they use go.
EngineImpl::~EngineImpl() {
  relief_.reset();
  const auto attempt = [](const auto& action) {
    try {
      action();
      return true;
    } catch (...) {
      return false; // Whoever waits on the failed part reports it; a destructor cannot.
    }
  };
  const bool orderly = std::uncaught_exceptions() == exceptions_at_start_ && attempt([&] {
                         trace_.finish();
                         pager_.evict_all();
                         sequencer_->finish();
                       });
  sequencer_.reset();
  if (!orderly) {
    attempt([&] { memory_note() = models_.empty() ? "" : memory_.explain(offload::Tier::Device); });
    communicator_.reset(); // Aborts what waits on the device for a rank that will never come.
  }
  attempt([&] { worker_.finish_all(); });
  attempt([&] { device_.synchronize(); });
}

at::ScalarType EngineImpl::dtype() const {
  switch (config_.mixed_precision) {
    case Precision::Bf16:
      return at::kBFloat16;
    case Precision::Fp16:
      return at::kHalf;
    default:
      return at::kFloat;
  }
}

void EngineImpl::wait_for_homes() {
  reducer_.drain();
  worker_.finish_all();
  device_.synchronize();
}

void EngineImpl::settle_writes(const char* occasion, bool holds_back) {
  settle(occasion, holds_back, {}, /*tentative=*/false);
}

bool EngineImpl::settle(const char* occasion, bool holds_back, std::span<double> riders, bool tentative) {
  flow_.conclude();
  std::vector<double> facts(riders.begin(), riders.end());
  for (ExposedOptimizer& exposed : exposed_) {
    exposed.look(facts, holds_back);
  }
  facts.push_back(!holds_back && writes_.has_writes() ? 1 : 0);
  if (!rank_.sequencer.meet(occasion, [&] { world_.all_reduce(facts, comm::Combine::Max); }, tentative)) {
    return false;
  }
  std::copy_n(facts.begin(), riders.size(), riders.begin());
  const double* cleared = facts.data() + riders.size();
  for (ExposedOptimizer& exposed : exposed_) {
    cleared = exposed.clear(cleared);
  }
  if (facts.back() > 0) {
    writes_.settle(holds_back);
  }
  fetcher_.forget_values();
  return true;
}

bool EngineImpl::is_exposed(const ShardedOptimizer& sharded) const {
  return std::ranges::any_of(exposed_, [&](const ExposedOptimizer& each) { return &each.optimizer() == &sharded; });
}

void EngineImpl::expose(ShardedOptimizer& sharded) {
  if (placement_.update_in_backward) {
    throw InputError(
        "a PyTorch optimizer steps from `.grad`, which --update_in_backward does not keep. Leave the flag out for this "
        "script.");
  }
  if (!is_exposed(sharded)) {
    exposed_.emplace_back(ExposedOptimizer::Parts{rank_, fetcher_, reducer_, pager_, writes_, flow_, loss_scale_},
                          sharded);
  }
}

ExposedOptimizer& EngineImpl::exposed(const ShardedOptimizer& sharded) {
  const auto found =
      std::ranges::find(exposed_, &sharded, [](const ExposedOptimizer& each) { return &each.optimizer(); });
  if (found == exposed_.end()) {
    throw InputError("this optimizer's gradients and state are hidden. Call interop::expose first.");
  }
  return *found;
}

void EngineImpl::come_to_rest() {
  settle_writes("changing its models");
  pager_.evict_all();
  rank_.sequencer.together("changing its models");
  worker_.finish_all();
  cache_sizer_.shrink();
}

void EngineImpl::resize_buffers() {
  cache_sizer_.forget();
  cache_sizer_.shrink();
  fetcher_.reserve();
  cache_sizer_.refit();
}

ShardedOptimizer* EngineImpl::take_over(const std::vector<TrainedModel>& models,
                                        const std::vector<ParameterGroup>& groups) {
  std::vector<OptimizerOptions> settings;
  settings.reserve(groups.size());
  for (const ParameterGroup& group : groups) {
    settings.push_back(group.options);
  }
  ModelInventory found = take_inventory(models, groups, dtype());
  if (!groups.empty()) {
    found.keeps_masters = [&rule = rule_for(settings)](at::ScalarType type) { return rule.keeps_masters(type); };
  }
  if (found.alone) {
    manage_alone(std::move(found));
    return nullptr;
  }
  come_to_rest();
  std::int64_t frozen_before = 0;
  for (const Model& other : models_) {
    frozen_before += other.frozen_on_host();
  }
  Model& model = models_.emplace_back(rank_, std::move(found), placement_, next_bucket_id_, frozen_before);
  next_bucket_id_ += static_cast<int>(model.buckets().size());
  ShardedOptimizer* sharded = nullptr;
  try {
    sharded = groups.empty() ? nullptr : &train(model, std::move(settings));
  } catch (...) { // It does not fit. The module is still as it was, and may be offered again.
    models_.pop_back();
    throw;
  }
  for (Bucket& bucket : model.buckets()) {
    fetcher_.add(bucket);
    pager_.add(bucket);
  }
  model.load(pager_);
  if (sharded != nullptr) {
    sharded->remember(models);
    for (TrainedBucket& trained : sharded->buckets()) {
      flow_.add(trained);
    }
  }
  resize_buffers();
  return sharded;
}

void EngineImpl::manage_alone(ModelInventory inventory) {
  Model& model = models_.emplace_back(rank_, std::move(inventory), placement_, next_lone_bucket_id_, 0);
  next_lone_bucket_id_ += static_cast<int>(model.buckets().size());
  for (Bucket& bucket : model.buckets()) {
    fetcher_.add(bucket);
    pager_.add(bucket);
  }
  model.load(pager_);
  fetcher_.reserve_alone();
  cache_sizer_.after_lone_change();
}

ShardedOptimizer& EngineImpl::train(Model& model, std::vector<OptimizerOptions> groups) {
  const StateOptions options =
      state_options(groups, placement_, config_.gradient_accumulation_steps > 1, model.buckets());
  const auto disk = placement_.uses_disk ? std::optional(DiskState(rank_, placement_)) : std::nullopt;
  std::list<ShardedOptimizer> pending;
  ShardedOptimizer& sharded = pending.emplace_back(rank_, pager_, reducer_, std::move(groups),
                                                   disk                        ? disk->tier(options)
                                                   : placement_.update_on_host ? host_tier(rank_, options)
                                                                               : device_tier(rank_, options, pager_),
                                                   placement_.update_in_backward);
  for (Bucket& bucket : model.buckets()) {
    if (bucket.trained) {
      sharded.add(bucket, model.groups_of(bucket), placement_.accumulate_locally);
    }
  }
  if (disk) {
    disk->take_room(model.buckets());
  }
  optimizers_.splice(optimizers_.end(), pending);
  return sharded;
}

void EngineImpl::release(const torch::nn::Module& module) {
  std::unordered_set<const c10::TensorImpl*> own;
  for (const NamedTensor& parameter : parameters_of(module)) {
    own.insert(parameter.tensor.unsafeGetTensorImpl());
  }
  // The newest first: an older one may still list parameters whose data was replaced since.
  const auto found = std::find_if(models_.rbegin(), models_.rend(), [&](Model& candidate) {
    return !candidate.buckets().empty() && std::ranges::all_of(candidate.buckets(), [&](const Bucket& bucket) {
      return std::ranges::all_of(bucket.parameters, [&](const Parameter& parameter) {
        return own.contains(parameter.tensor.unsafeGetTensorImpl());
      });
    });
  });
  if (found == models_.rend()) {
    throw InputError(
        "Engine::release takes a module with all that one call of this engine's manage() or prepare() was given, "
        "once.");
  }
  const auto model = std::prev(found.base());
  const bool alone = model->alone();
  if (!alone) {
    come_to_rest();
  }
  for (Bucket& bucket : model->buckets()) {
    pager_.remove(bucket);
    fetcher_.remove(bucket);
  }
  device_.synchronize();
  end_training(*model);
  models_.erase(model);
  if (!alone) {
    resize_buffers();
  } else if (models_.empty()) {
    cache_sizer_.shrink();
  }
}

void EngineImpl::end_training(Model& model) {
  const auto sharded = std::ranges::find_if(optimizers_, [&](ShardedOptimizer& candidate) {
    return candidate.buckets().front().bucket.id >= model.buckets().front().id &&
           candidate.buckets().front().bucket.id <= model.buckets().back().id;
  });
  if (sharded != optimizers_.end()) {
    for (const TrainedBucket& trained : sharded->buckets()) {
      flow_.remove(trained);
    }
    exposed_.remove_if([&](const ExposedOptimizer& each) { return &each.optimizer() == &*sharded; });
    optimizers_.erase(sharded);
  }
}

void EngineImpl::backward(const at::Tensor& loss) {
  if (!loss.defined() || loss.numel() != 1) {
    throw InputError("Engine::backward takes a loss of one element. Take its mean first.");
  }
  const c10::AutoGradMode with_gradients(true);
  const at::Tensor scaled = loss.to(at::kFloat).mul(loss_scale_.value() / config_.gradient_accumulation_steps);
  backward({scaled}, [&] { scaled.backward(); }, loss_scale_.value(), /*complete=*/false, /*tentative=*/false);
}

bool EngineImpl::backward(const std::vector<at::Tensor>& roots, const std::function<void()>& run, double loss_scale,
                          bool complete, bool tentative) {
  if (optimizers_.empty()) {
    throw InputError("Engine::backward has nothing to train. Call Engine::prepare first.");
  }
  if (config_.deterministic && device_.id().is_cuda() && at::globalContext().benchmarkCuDNN()) {
    throw InputError(
        "the program has set torch.backends.cudnn.benchmark, which picks kernels by timing them, so --deterministic "
        "cannot hold. Leave one of the two out.");
  }
  GradientFlow::Outlook outlook = flow_.foresee(roots);
  if (!settle("backward", /*holds_back=*/false, outlook.turns, tentative)) {
    return false;
  }
  cache_sizer_.before_backward();
  trace_.before_backward();
  // The last update reads the gradients that this backward overwrites. Forward has waited for nearly all of it.
  worker_.finish(last_update_);
  if (placement_.update_in_backward) {
    const bool finite =
        std::ranges::all_of(roots, [](const at::Tensor& root) { return std::isfinite(root.sum().item<double>()); });
    std::ranges::for_each(optimizers_, [&](ShardedOptimizer& sharded) { sharded.before_backward(finite); });
  }
  std::ranges::for_each(exposed_, &ExposedOptimizer::before_backward);
  std::exception_ptr failure;
  try {
    for (ShardedOptimizer& sharded : optimizers_) {
      std::ranges::for_each(sharded.buckets(), &TrainedBucket::apply_clip);
    }
    flow_.backward(outlook, {roots, run, loss_scale, complete, /*exposed=*/!exposed_.empty()});
  } catch (...) {
    failure = std::current_exception();
  }
  std::ranges::for_each(optimizers_, [&](ShardedOptimizer& sharded) { sharded.after_backward(failure != nullptr); });
  std::ranges::for_each(exposed_, &ExposedOptimizer::after_backward);
  if (failure) {
    std::rethrow_exception(failure);
  }
  return true;
}

std::optional<StepResult> EngineImpl::step(ShardedOptimizer& sharded, int least_micro_batches) {
  if (sharded.window().micro_batches < least_micro_batches) {
    sharded.window().resting = true;
    attempts_at_rest_ = attempts();
    return std::nullopt;
  }
  settle_writes("the optimizer's step");
  return update(sharded, /*keeps_gradients=*/false);
}

StepResult EngineImpl::update(ShardedOptimizer& sharded, bool keeps_gradients) {
  const double scale = sharded.window().loss_scale;
  const StepResult result = sharded.step(keeps_gradients);
  last_update_ = worker_.last_posted();
  loss_scale_.observe(!result.skipped, scale, sharded.hopeless_steps());
  cache_sizer_.after_step();
  trace_.after_step();
  return result;
}

double EngineImpl::clip_grad_norm(const std::vector<at::Tensor>& parameters, double max_norm) {
  std::unordered_set<const c10::TensorImpl*> given;
  for (const at::Tensor& parameter : parameters) {
    given.insert(parameter.unsafeGetTensorImpl());
  }
  const auto is_given = [&](const Parameter& member) { return given.contains(member.tensor.unsafeGetTensorImpl()); };
  flow_.conclude();
  if (!exposed_.empty()) {
    settle_writes("clipping gradients");
  }
  std::vector<TrainedBucket*> clipped;
  std::array<double, 1> total{};
  for (ShardedOptimizer& sharded : optimizers_) {
    if (std::isfinite(max_norm)) {
      sharded.check_clipping();
    }
    std::vector<TrainedBucket*> chosen;
    for (TrainedBucket& trained : sharded.buckets()) {
      if (std::ranges::all_of(trained.bucket.parameters, is_given)) {
        chosen.push_back(&trained);
      } else if (std::ranges::any_of(trained.bucket.parameters, is_given)) {
        throw InputError(fmt::format(
            "gradients are clipped by whole models, but only some of the trained parameters from {} on were given. "
            "Pass all of that model's, or none.",
            trained.bucket.name));
      }
    }
    total[0] += sharded.own_sum_of_squares(chosen) / (sharded.window().loss_scale * sharded.window().loss_scale);
    clipped.insert(clipped.end(), chosen.begin(), chosen.end());
  }
  rank_.sequencer.together("clipping gradients", [&] { world_.all_reduce(total, comm::Combine::Sum); });
  const double norm = std::sqrt(total[0]);
  const double factor = std::isfinite(norm) ? clip_factor(norm, max_norm) : 1;
  for (TrainedBucket* trained : clipped) {
    trained->clip *= factor;
  }
  for (ExposedOptimizer& exposed : exposed_) {
    exposed.after_clipping(is_given, factor);
  }
  return norm;
}

void EngineImpl::zero_grad(ShardedOptimizer& sharded) {
  if (sharded.window().resting) {
    return;
  }
  sharded.check_discardable();
  if (sharded.window().micro_batches > 0) {
    flow_.conclude();
    reducer_.drain();
    worker_.finish_all(); // It may still be reading gradients that the next backward overwrites.
  }
  sharded.zero_grad(); // A backward that failed may have marked parameters before it was counted.
}

std::int64_t EngineImpl::attempts() const {
  return pager_.uses() + memory_.refusals();
}

// Work that began after a resting step() and ends in trim() has been given up, and its window with it. With several
// ranks that cannot be known alike on all.
void EngineImpl::give_up_work() {
  if (world_.size() == 1 && attempts() != attempts_at_rest_) {
    for (ShardedOptimizer& sharded : optimizers_) {
      sharded.window().resting = false;
    }
  }
}

at::Tensor EngineImpl::values(const at::Tensor& tensor, at::ScalarType dtype) {
  report_progress();
  const PlainTensors plain;
  const PagedStorage* storage = PagedStorage::of(tensor);
  if (storage == nullptr || storage->source != &pager_ || !covers_storage(tensor) ||
      tensor.scalar_type() != storage->bucket->dtype) {
    return tensor.detach().to(at::kCPU, dtype, /*non_blocking=*/false, /*copy=*/true).contiguous();
  }
  Bucket& bucket = *storage->bucket;
  const at::Tensor& written = storage->stands_for();
  if (written.defined() && !bucket.trained) {
    return written.view(tensor.sizes()).to(at::kCPU, dtype, /*non_blocking=*/false, /*copy=*/true);
  }
  const at::Tensor stored = fetcher_.values(bucket, storage->parameter);
  return (written.defined() ? with_masters(written.cpu(), stored, bucket.dtype) : stored)
      .view(tensor.sizes())
      .to(dtype);
}

} // namespace dt::runtime
