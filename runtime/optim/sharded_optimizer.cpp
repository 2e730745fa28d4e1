#include "runtime/optim/sharded_optimizer.h"

#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "dt/errors.h"

namespace dt::runtime {
namespace {

void check_attached(const Bucket& bucket) {
  for (const Parameter& parameter : bucket.parameters) {
    if (PagedStorage::of(parameter.tensor) != parameter.storage.get()) {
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

void check(const AdamW& options) {
  const auto require = [](bool holds, const char* name, double value, const char* range) {
    if (!holds || !std::isfinite(value)) {
      throw InputError(fmt::format("AdamW's {} is {}, but must be {}.", name, value, range));
    }
  };
  require(options.lr >= 0, "learning rate", options.lr, "0 or more");
  require(options.beta1 >= 0 && options.beta1 < 1, "beta1", options.beta1, "from 0 to below 1");
  require(options.beta2 >= 0 && options.beta2 < 1, "beta2", options.beta2, "from 0 to below 1");
  require(options.eps >= 0, "epsilon", options.eps, "0 or more");
  require(options.weight_decay >= 0, "weight decay", options.weight_decay, "0 or more");
}

ShardedOptimizer::ShardedOptimizer(const RankContext& rank, Pager& pager, Reducer& reducer, std::vector<AdamW> groups,
                                   std::unique_ptr<StateTier> tier)
    : rank_(rank),
      pager_(pager),
      reducer_(reducer),
      groups_(std::move(groups)),
      state_type_(groups_.front().state),
      tier_(std::move(tier)) {
  check_state_types(groups_);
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
  buckets_.push_back({.bucket = bucket, .window = window_, .state = tier_->make_state(bucket)});
  TrainedBucket& trained = buckets_.back();
  for (const std::size_t group : groups) {
    trained.members.push_back({.group = group});
  }
  if (accumulate_locally) {
    trained.local_sum.data = rank_.memory.on_device("gradients", bucket.numel, at::kFloat);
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
  std::vector<at::Tensor> sums;
  bool counts = false;
  for (TrainedBucket* trained : chosen) {
    if (trained->reduced) {
      const at::Tensor sum = trained->state->sum_of_squares();
      sums.push_back(trained->clip == 1 ? sum : sum.mul(trained->clip * trained->clip));
      counts = trained->bucket.sliced() || rank_.world.rank() == 0; // Whole gradients are the same on every rank.
    }
  }
  return counts ? at::stack(sums).sum().item<double>() : 0;
}

StepResult ShardedOptimizer::step() {
  const c10::NoGradGuard no_grad;
  std::ranges::for_each(groups_, check);
  check_state_unchanged(groups_, state_type_);
  std::vector<TrainedBucket*> stepping;
  for (TrainedBucket& trained : buckets_) {
    check_attached(trained.bucket);
    reducer_.flush(trained);
    if (trained.reduced) {
      stepping.push_back(&trained);
      pager_.evict(trained.bucket);
    }
  }
  pager_.mark_step();
  auto waiting = rank_.timeline.span(offload::Lane::HostWait, "the gradient norm");
  std::vector<double> totals{own_sum_of_squares(stepping)};
  // The next forward waits only for the bucket that it needs, so the update takes them in that order.
  std::ranges::stable_sort(stepping, std::greater{}, &TrainedBucket::last_submitted);
  for (const TrainedBucket& trained : buckets_) {
    for (const TrainedBucket::Member& member : trained.members) {
      totals.push_back(member.touched ? 1 : 0);
    }
  }
  // The gates close inside the joint task: every gather before it is of the old weights, and every later one of the
  // new.
  std::vector<std::shared_ptr<Gate::Change>> changes;
  offload::Fences readers;
  rank_.sequencer.together("the optimizer's step", [&] {
    rank_.world.all_reduce(totals, comm::Combine::Sum);
    for (TrainedBucket* trained : stepping) {
      if (std::isfinite(totals.front())) {
        changes.push_back(trained->bucket.gate.close());
      }
    }
    readers = {offload::Fence(rank_.device.upload()), offload::Fence(rank_.device.conversion()),
               offload::Fence(rank_.device.collective())};
  });

  waiting.reset();
  const double norm = std::sqrt(totals.front()) / window_.loss_scale;
  auto touched = totals.begin() + 1;
  for (TrainedBucket& trained : buckets_) {
    for (TrainedBucket::Member& member : trained.members) {
      member.touched = *touched++ > 0;
    }
  }
  const double clip = max_grad_norm_ ? clip_factor(norm, *max_grad_norm_) : 1.0;
  for (std::size_t index = 0; index < changes.size(); ++index) {
    TrainedBucket& trained = *stepping[index];
    trained.state->update({advance(trained), clip * trained.clip / window_.loss_scale, readers,
                           std::move(changes[index]), trained.bucket.saved});
  }
  zero_grad();
  return {.grad_norm = norm, .skipped = !std::isfinite(norm)};
}

std::vector<Segment> ShardedOptimizer::advance(TrainedBucket& trained) const {
  std::vector<Segment> segments;
  const TrainedBucket::Member* previous = nullptr;
  for (std::size_t index = 0; index < trained.members.size(); ++index) {
    TrainedBucket::Member& member = trained.members[index];
    member.steps += member.touched ? 1 : 0;
    const Range range = trained.bucket.parameters[index].range.intersect(trained.bucket.share);
    if (!member.touched || range.empty()) {
      previous = nullptr;
      continue;
    }
    if (previous != nullptr && previous->group == member.group && previous->steps == member.steps) {
      segments.back().range.end = range.end; // The padding between them is zeros, and stays so.
    } else {
      segments.push_back({range, groups_[member.group], member.steps});
    }
    previous = &member;
  }
  return segments;
}

void ShardedOptimizer::zero_grad() {
  window_ = {};
  for (TrainedBucket& trained : buckets_) {
    trained.reduced = false;
    trained.clip = 1;
    trained.local_sum_pending = false;
    for (TrainedBucket::Member& member : trained.members) {
      member.touched = false;
    }
  }
}

} // namespace dt::runtime
