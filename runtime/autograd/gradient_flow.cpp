#include "runtime/autograd/gradient_flow.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "dt/errors.h"

namespace dt::runtime {
namespace {

/// Gradients that wait for their bucket's turn may fill this many of the largest buckets on the device.
constexpr std::int64_t kBucketsHeld = 3;

std::int64_t device_bytes(const at::Tensor& tensor) {
  return tensor.is_cpu() ? 0 : static_cast<std::int64_t>(tensor.nbytes());
}

} // namespace

void GradientFlow::add(TrainedBucket& trained) {
  Lane& lane = owned_lanes_.emplace_back(trained);
  lanes_.push_back(&lane);
  lane.taps.resize(trained.members.size());
  for (std::size_t index = 0; index < lane.taps.size(); ++index) {
    tap(lane, index);
  }
  largest_bucket_bytes_ = std::max(largest_bucket_bytes_, trained.bucket.bytes());
}

void GradientFlow::tap(Lane& lane, std::size_t parameter) {
  const at::Tensor& tensor = lane.trained.bucket.parameters[parameter].tensor;
  const bool required = tensor.requires_grad();
  tensor.set_requires_grad(true); // Only such a tensor has a node. It keeps the node while it is frozen.
  lane.taps[parameter] = std::make_unique<GradientTap>(
      tensor, [this, &lane, parameter](at::Tensor gradient) { arrive(lane, parameter, std::move(gradient)); });
  tensor.set_requires_grad(required);
}

void GradientFlow::retap(const TrainedBucket& trained, std::size_t parameter) {
  tap(**std::ranges::find(lanes_, &trained, [](const Lane* lane) { return &lane->trained; }), parameter);
}

void GradientFlow::remove(const TrainedBucket& trained) {
  std::erase_if(lanes_, [&](const Lane* lane) { return &lane->trained == &trained; });
  owned_lanes_.remove_if([&](const Lane& lane) { return &lane.trained == &trained; });
}

void GradientFlow::backward(const std::vector<at::Tensor>& roots, const std::function<void()>& run, double loss_scale) {
  ++backwards_;
  loss_scale_ = loss_scale;
  plan(roots);
  running_ = true;
  try {
    if (std::ranges::any_of(roots, &at::Tensor::requires_grad)) { // A rank may have skipped every trained layer.
      run();
    }
    running_ = false;
    finish();
  } catch (...) {
    abandon();
    throw;
  }
}

// What has been submitted stays in its window until zero_grad(). The rest goes now, since memory may be what ran out.
void GradientFlow::abandon() {
  const std::scoped_lock lock(mutex_);
  running_ = false;
  order_.clear();
  for (Lane& lane : owned_lanes_) {
    lane.held.clear();
    lane.trained.window.resting = false;
  }
}

void GradientFlow::plan(const std::vector<at::Tensor>& roots) {
  const auto schedule = gradient_schedule(roots);
  std::vector<std::pair<std::uint64_t, std::size_t>> last_nodes;
  for (std::size_t index = 0; index < lanes_.size(); ++index) {
    Lane& lane = *lanes_[index];
    lane.due.assign(lane.taps.size(), std::nullopt);
    lane.outstanding = 0;
    lane.held.clear();
    std::uint64_t last = std::numeric_limits<std::uint64_t>::max();
    for (std::size_t parameter = 0; parameter < lane.taps.size(); ++parameter) {
      if (const auto found = schedule.find(lane.taps[parameter]->key()); found != schedule.end()) {
        lane.due[parameter] = found->second;
        last = std::min(last, found->second);
        ++lane.outstanding;
      }
    }
    if (lane.outstanding > 0) {
      last_nodes.emplace_back(last, index);
    }
  }
  std::ranges::sort(last_nodes, std::greater{});

  // A bucket's turn is its latest on any rank, from 1; 0 if no rank uses it. The last entry is for the loss.
  std::vector<double> turns(lanes_.size() + 1);
  for (std::size_t turn = 0; turn < last_nodes.size(); ++turn) {
    turns[last_nodes[turn].second] = static_cast<double>(turn + 1);
  }
  turns.back() = std::ranges::any_of(roots, &at::Tensor::requires_grad) ? 1 : 0;
  rank_.sequencer.together("backward", [&] { rank_.world.all_reduce(turns, comm::Combine::Max); });
  if (turns.back() == 0) {
    throw InputError("the loss does not depend on any trained parameter. Compute it with gradients enabled.");
  }

  std::vector<std::size_t> indices(lanes_.size());
  std::iota(indices.begin(), indices.end(), 0);
  std::ranges::stable_sort(indices, {}, [&](std::size_t index) { return turns[index]; });
  order_.clear();
  for (const std::size_t index : indices) {
    if (turns[index] > 0) {
      order_.push_back(lanes_[index]);
    }
  }
  last_node_.reset();
  held_on_device_ = 0;
}

void GradientFlow::arrive(Lane& lane, std::size_t parameter, at::Tensor gradient) {
  const std::scoped_lock lock(mutex_);
  if (!running_) {
    throw InputError(
        "a trained parameter got a gradient outside the engine. Call engine.backward(loss) in place of "
        "loss.backward().");
  }
  const std::optional<std::uint64_t> node = std::exchange(lane.due[parameter], std::nullopt);
  // What one node delivers is on the device all at once anyway, so only gradients that outstay their node spill.
  if (!node || node != std::exchange(last_node_, node)) {
    spill();
  }
  lane.outstanding -= node ? 1 : 0;
  if (gradient.defined()) {
    lane.trained.members[parameter].touched = true;
    lane.held.push_back({parameter, gradient.is_sparse() ? gradient.to_dense() : std::move(gradient)});
    held_on_device_ += device_bytes(lane.held.back().values);
  }
  while (!order_.empty() && order_.front()->outstanding == 0) {
    submit(*order_.front());
    order_.pop_front();
  }
}

void GradientFlow::spill() {
  const auto too_much = [&] { return held_on_device_ > kBucketsHeld * largest_bucket_bytes_; };
  for (auto lane = owned_lanes_.rbegin(); lane != owned_lanes_.rend() && too_much(); ++lane) {
    for (partition::Gradient& gradient : lane->held) {
      if (const at::Tensor values = gradient.values; !values.is_cpu() && too_much()) {
        gradient.values =
            rank_.memory.on_host(Purpose::WaitingGradients, values.numel(), values.scalar_type(), offload::Pinned::No)
                .view(values.sizes())
                .copy_(values);
        held_on_device_ -= device_bytes(values);
      }
    }
  }
}

void GradientFlow::submit(Lane& lane) {
  const c10::NoGradGuard no_grad;
  for (const partition::Gradient& gradient : lane.held) {
    held_on_device_ -= device_bytes(gradient.values);
  }
  lane.trained.window.count(backwards_, loss_scale_);
  reducer_.submit(lane.trained, std::exchange(lane.held, {}), loss_scale_);
}

void GradientFlow::finish() {
  for (; !order_.empty(); order_.pop_front()) {
    submit(*order_.front());
  }
  // For each bucket the ranks learn whether any has late gradients, and which parameters have a gradient on any.
  std::vector<double> facts;
  for (const Lane* lane : lanes_) {
    facts.push_back(lane->held.empty() ? 0 : 1);
    for (const TrainedBucket::Member& member : lane->trained.members) {
      facts.push_back(member.touched ? 1 : 0);
    }
  }
  rank_.sequencer.together("the end of backward", [&] { rank_.world.all_reduce(facts, comm::Combine::Max); });
  auto fact = facts.begin();
  for (Lane* lane : lanes_) {
    if (*fact++ > 0) {
      submit(*lane);
    }
    for (TrainedBucket::Member& member : lane->trained.members) {
      member.touched = *fact++ > 0;
    }
  }
}

} // namespace dt::runtime
