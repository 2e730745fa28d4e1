#include "runtime/optim/sharded_optimizer.h"

#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <utility>

#include "dt/errors.h"
#include "dt/interop.h"
#include "runtime/optim/passes.h"

namespace dt::runtime {
namespace {

void check_attached(const TrainedBucket& trained) {
  for (std::size_t index = 0; index < trained.members.size(); ++index) {
    const Parameter& parameter = trained.bucket.parameters[index];
    if (trained.members[index].group && PagedStorage::of(parameter.tensor) != &storage_of(parameter)) {
      throw InputError(
          "a trained parameter's data was replaced, as by Module::to or set_data, after the engine took it over. The "
          "engine moves and converts models itself; to change values, use copy_.");
    }
  }
}

} // namespace

double clip_factor(double norm, double max_norm) {
  constexpr double kEpsilon = 1e-6;
  return std::min(max_norm / (norm + kEpsilon), 1.0);
}

// Note [Updates in backward]
// Without clipping, a bucket's update needs only its own gradient, so it can take that as it arrives and keep nothing.
// The result is the ordinary step's, as long as backward is done with the bucket and the step is not to be skipped.
// The pager refuses a bucket that is spent, and so does its sink. Only the loss is known in time to skip a step. If
// backward fails halfway, or finds a gradient that is not finite, the weights are spoilt: nothing trains on or saves a
// checkpoint until one has been restored.
class ShardedOptimizer::UpdatingSink final : public partition::GradientSink {
 public:
  UpdatingSink(ShardedOptimizer& owner, std::size_t index)
      : owner_(owner), index_(index), compute_(owner.rank_.device.current()) {}

  void expect(bool first) override {
    if (!first) {
      throw InputError(
          fmt::format("a gradient for the weights from {} on came after their update, as under reentrant "
                      "checkpointing. Leave --update_in_backward out for this model.",
                      owner_.buckets_[index_].bucket.name));
    }
    compute_ = owner_.rank_.device.current();
  }

  offload::Fence receive(const at::Tensor& reduced, bool /*first*/) override {
    // One rank's reduction leaves the gradient as the compute stream has packed it, so that need not wait.
    const c10::StreamGuard on_stream(compute_);
    return owner_.update_early(owner_.buckets_[index_], reduced);
  }

 private:
  ShardedOptimizer& owner_;
  std::size_t index_;
  c10::Stream compute_;
};

ShardedOptimizer::ShardedOptimizer(const RankContext& rank, Pager& pager, partition::Reducer& reducer,
                                   std::vector<OptimizerOptions> groups, std::unique_ptr<StateTier> tier,
                                   bool updates_in_backward)
    : rank_(rank),
      pager_(pager),
      reducer_(reducer),
      groups_(std::move(groups)),
      rule_(rule_for(groups_)),
      rule_name_(rule_name(groups_.front())),
      numbers_(rule_.passes().numbers.size()),
      tier_(std::move(tier)),
      updates_in_backward_(updates_in_backward) {}

bool ShardedOptimizer::is_external() const {
  return groups_.front().rule == interop::kExternalRule;
}

void ShardedOptimizer::check_groups() const {
  if (&rule_for(groups_) != &rule_) {
    throw InputError(
        fmt::format("the optimizer was changed from {} to {} after Engine::prepare, which fixes its `state` and "
                    "`rule`. Set them before.",
                    rule_name_, rule_name(groups_.front())));
  }
}

ShardedOptimizer::~ShardedOptimizer() {
  await_saved();
}

void ShardedOptimizer::await_saved() const {
  if (saving_.valid()) {
    saving_.wait();
  }
}

void ShardedOptimizer::add(Bucket& bucket, const std::vector<std::size_t>& groups, bool accumulate_locally) {
  std::unique_ptr<OptimizerState> state = tier_->make_state(bucket);
  partition::GradientSink* sink = state.get();
  if (updates_in_backward_) {
    sink = sinks_.emplace_back(std::make_unique<UpdatingSink>(*this, buckets_.size())).get();
  }
  buckets_.push_back({{bucket, window_, *sink}, std::move(state)});
  TrainedBucket& trained = buckets_.back();
  for (const std::size_t group : groups) {
    trained.members.push_back({.group = group});
  }
  if (accumulate_locally) {
    trained.local_sum.whole = rank_.memory.on_device(Purpose::Gradients, bucket.numel, at::kFloat);
  }
  bucket.masters = trained.state.get();
  reducer_.reserve(trained);
}

void ShardedOptimizer::remember(const std::vector<TrainedModel>& models) {
  for (const TrainedModel& model : models) {
    models_.push_back({parameters_of(model.module), buffers_of(model.module)});
  }
}

double ShardedOptimizer::own_sum_of_squares(const std::vector<TrainedBucket*>& chosen) {
  const c10::NoGradGuard no_grad;
  for (TrainedBucket* trained : chosen) {
    reducer_.flush(*trained);
  }
  reducer_.drain();
  std::map<c10::DeviceType, std::vector<at::Tensor>> sums;
  bool counts = false;
  for (TrainedBucket* trained : chosen) {
    if (trained->reduced) {
      const at::Tensor sum = trained->state->sum_of_squares();
      sums[sum.device().type()].push_back(trained->clip == 1 ? sum : sum.mul(trained->clip * trained->clip));
      counts = trained->bucket.is_sharded() || rank_.world.rank() == 0; // Whole gradients are the same on every rank.
    }
  }
  double total = 0;
  for (const auto& [device, parts] : sums) {
    total += counts ? at::stack(parts).sum().item<double>() : 0;
  }
  return total;
}

StepResult ShardedOptimizer::step(bool keeps_gradients) {
  const c10::NoGradGuard no_grad;
  if (updates_in_backward_) {
    return end_early_step();
  }
  check_groups();
  std::vector<TrainedBucket*> summed;
  std::vector<TrainedBucket*> stepping;
  std::map<const TrainedBucket*, at::Tensor> resident;
  for (TrainedBucket& trained : buckets_) {
    reducer_.flush(trained);
    if (trained.reduced) {
      summed.push_back(&trained);
    }
    if (trained.reduced &&
        std::ranges::any_of(trained.members, [](const auto& member) { return member.group.has_value(); })) {
      stepping.push_back(&trained);
      resident[&trained] = withdraw(trained);
    }
    check_attached(trained);
  }
  pager_.mark_step();
  auto waiting = rank_.timeline.span(offload::Lane::HostWait, "the gradient norm");
  std::array<double, 1> totals{own_sum_of_squares(summed)};
  // The next forward waits only for the bucket that it needs, so the update takes them in that order.
  std::ranges::stable_sort(stepping, std::greater{}, &TrainedBucket::last_submitted);
  // Issuing the streamed updates may block this thread, so the host's worker gets its own first.
  std::ranges::stable_partition(stepping, [](const TrainedBucket* trained) { return !trained->state->is_streamed(); });
  // The gates close inside the step's last joint task: every gather before it is of the old weights, and every later
  // one of the new. A gather that waited at a gate would hold up a joint task behind it for ever.
  std::vector<std::shared_ptr<Gate::Change>> changes;
  offload::Fences last_reads;
  const auto close_gates = [&] {
    for (TrainedBucket* trained : stepping) {
      changes.push_back(trained->bucket.gate.close());
    }
    last_reads = readers();
  };
  const Passes passes = rule_.passes();
  rank_.sequencer.together("the optimizer's step", [&] {
    rank_.world.all_reduce(totals, comm::Combine::Sum);
    if (!std::isfinite(totals.front())) {
      stepping.clear();
    }
    if (passes.count == 0) {
      close_gates();
    }
  });

  waiting.reset();
  const double norm = std::sqrt(totals.front()) / window_.loss_scale;
  const double clip = max_grad_norm_ ? clip_factor(norm, *max_grad_norm_) : 1.0;
  std::vector<BucketUpdate> updates;
  updates.reserve(stepping.size());
  for (TrainedBucket* trained : stepping) {
    updates.push_back({trained,
                       {.segments = advance(*trained),
                        .gradient_factor = clip * trained->clip / window_.loss_scale,
                        .saved = trained->bucket.saved,
                        .numbers = numbers_,
                        .resident = resident.at(trained)}});
  }
  if (passes.count > 0) {
    rule_.conclude(groups_, run_passes(rank_, passes, updates), numbers_);
    rank_.sequencer.together("the optimizer's update", close_gates);
  }
  for (std::size_t index = 0; index < updates.size(); ++index) {
    auto& [trained, update] = updates[index];
    update.readers = last_reads;
    update.change = std::move(changes[index]);
    update.next_numbers = numbers_;
    trained->state->update(std::move(update));
    trained->clip = trained->state->scales_gradient() ? window_.loss_scale : clip * trained->clip;
  }
  if (!keeps_gradients) {
    zero_grad();
    tier_->release_gradients();
  }
  return {.grad_norm = norm, .skipped = !std::isfinite(norm)};
}

at::Tensor ShardedOptimizer::withdraw(TrainedBucket& trained) const {
  if (trained.state->is_streamed()) {
    return pager_.lend_or_evict(trained.bucket);
  }
  pager_.evict(trained.bucket);
  return {};
}

offload::Fences ShardedOptimizer::readers() const {
  return {offload::Fence(rank_.device.upload()), offload::Fence(rank_.device.conversion()),
          offload::Fence(rank_.device.collective())};
}

void ShardedOptimizer::before_backward(bool loss_is_finite) {
  check_weights();
  if (window_.micro_batches > 0) {
    throw InputError(
        "with --update_in_backward each backward is a whole step. Call Optimizer::step after each, or leave the flag "
        "out.");
  }
  check_groups();
  std::ranges::for_each(buckets_, check_attached);
  progress_ = loss_is_finite ? Progress::None : Progress::Skipped;
}

offload::Fence ShardedOptimizer::update_early(TrainedBucket& trained, const at::Tensor& reduced) {
  Bucket& bucket = trained.bucket;
  Update update{.resident = withdraw(trained)};
  bucket.await_saved();
  if (progress_ != Progress::Skipped) {
    progress_ = Progress::Updated;
    update.segments = advance(trained);
  }
  bucket.is_spent = true;
  update.change = bucket.gate.close();
  update.readers = readers();
  return trained.state->consume(reduced, std::move(update));
}

void ShardedOptimizer::after_backward(bool failed) {
  for (TrainedBucket& trained : buckets_) {
    trained.bucket.is_spent = false;
  }
  if (failed && progress_ == Progress::Updated) {
    progress_ = Progress::Spoilt;
  }
}

StepResult ShardedOptimizer::end_early_step() {
  check_weights();
  std::vector<TrainedBucket*> all;
  for (TrainedBucket& trained : buckets_) {
    all.push_back(&trained);
  }
  pager_.mark_step();
  const auto waiting = rank_.timeline.span(offload::Lane::HostWait, "the gradient norm");
  const StepResult result{.grad_norm = std::sqrt(own_sum_of_squares(all)), .skipped = progress_ == Progress::Skipped};
  if (!result.skipped && !std::isfinite(result.grad_norm)) {
    progress_ = Progress::Spoilt;
    throw NonFiniteGradient(
        "the loss was finite but its gradient was not, and backward has already put that into the weights. Resume from "
        "a checkpoint without --update_in_backward, so that such a step is skipped.");
  }
  progress_ = Progress::None;
  zero_grad();
  return result;
}

void ShardedOptimizer::check_weights() const {
  if (progress_ == Progress::Spoilt) {
    throw InputError(
        "a step under --update_in_backward has failed after it changed weights. Restore a checkpoint to go on.");
  }
}

void ShardedOptimizer::check_discardable() const {
  check_weights();
  if (progress_ == Progress::Updated) {
    throw InputError(
        "with --update_in_backward these gradients are already in the weights, so zero_grad cannot discard them. Call "
        "Optimizer::step, or leave the flag out.");
  }
}

void ShardedOptimizer::check_clipping() const {
  if (updates_in_backward_) {
    throw InputError(
        "--update_in_backward changes weights before the gradient's norm is known. Leave it out, or do not clip.");
  }
}

void ShardedOptimizer::set_max_grad_norm(std::optional<double> max_norm) {
  if (max_norm) {
    check_clipping();
  }
  max_grad_norm_ = max_norm;
}

std::vector<Segment> ShardedOptimizer::advance(TrainedBucket& trained) const {
  std::vector<Segment> segments;
  const TrainedBucket::Member* previous = nullptr;
  for (std::size_t index = 0; index < trained.members.size(); ++index) {
    TrainedBucket::Member& member = trained.members[index];
    member.steps += member.is_stepping() ? 1 : 0;
    const Range range = trained.bucket.parameters[index].range.intersect(trained.bucket.shard);
    if (!member.touched || !member.group || range.empty()) {
      previous = nullptr;
      continue;
    }
    if (previous != nullptr && previous->group == member.group && previous->steps == member.steps) {
      segments.back().range.end = range.end; // The padding between them is zeros, and stays so.
    } else {
      segments.push_back({range, groups_[*member.group], member.steps, index});
    }
    previous = trained.state->statistics().is_per_parameter() ? nullptr : &member;
  }
  return segments;
}

void ShardedOptimizer::zero_grad() {
  window_ = {};
  for (TrainedBucket& trained : buckets_) {
    trained.forget_gradient();
    for (TrainedBucket::Member& member : trained.members) {
      member.touched = false;
    }
  }
}

} // namespace dt::runtime
