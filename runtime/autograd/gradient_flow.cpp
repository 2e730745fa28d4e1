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
  Inbox& inbox = owned_inboxes_.emplace_back(trained);
  inboxes_.push_back(&inbox);
  inbox.taps.resize(trained.members.size());
  for (std::size_t index = 0; index < inbox.taps.size(); ++index) {
    tap(inbox, index);
  }
  largest_bucket_bytes_ = std::max(largest_bucket_bytes_, trained.bucket.bytes());
}

void GradientFlow::tap(Inbox& inbox, std::size_t parameter) {
  const at::Tensor& tensor = inbox.trained.bucket.parameters[parameter].tensor;
  const bool required = tensor.requires_grad();
  tensor.set_requires_grad(true); // Only such a tensor has a node. It keeps the node while it is frozen.
  inbox.taps[parameter] = std::make_unique<GradientTap>(
      tensor, [this, &inbox, parameter](at::Tensor gradient) { arrive(inbox, parameter, std::move(gradient)); });
  tensor.set_requires_grad(required);
}

void GradientFlow::retap(const TrainedBucket& trained, std::size_t parameter) {
  tap(**std::ranges::find(inboxes_, &trained, [](const Inbox* inbox) { return &inbox->trained; }), parameter);
}

void GradientFlow::remove(const TrainedBucket& trained) {
  std::erase_if(inboxes_, [&](const Inbox* inbox) { return &inbox->trained == &trained; });
  owned_inboxes_.remove_if([&](const Inbox& inbox) { return &inbox.trained == &trained; });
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
  for (Inbox& inbox : owned_inboxes_) {
    inbox.held.clear();
    inbox.trained.window.resting = false;
  }
}

void GradientFlow::plan(const std::vector<at::Tensor>& roots) {
  const auto schedule = gradient_schedule(roots);
  std::vector<std::pair<std::uint64_t, std::size_t>> last_nodes;
  for (std::size_t index = 0; index < inboxes_.size(); ++index) {
    Inbox& inbox = *inboxes_[index];
    inbox.due.assign(inbox.taps.size(), std::nullopt);
    inbox.outstanding = 0;
    inbox.held.clear();
    std::uint64_t last = std::numeric_limits<std::uint64_t>::max();
    for (std::size_t parameter = 0; parameter < inbox.taps.size(); ++parameter) {
      if (const auto found = schedule.find(inbox.taps[parameter]->key()); found != schedule.end()) {
        inbox.due[parameter] = found->second;
        last = std::min(last, found->second);
        ++inbox.outstanding;
      }
    }
    if (inbox.outstanding > 0) {
      last_nodes.emplace_back(last, index);
    }
  }
  std::ranges::sort(last_nodes, std::greater{});

  // A bucket's turn is its latest on any rank, from 1; 0 if no rank uses it. The last entry is for the loss.
  std::vector<double> turns(inboxes_.size() + 1);
  for (std::size_t turn = 0; turn < last_nodes.size(); ++turn) {
    turns[last_nodes[turn].second] = static_cast<double>(turn + 1);
  }
  turns.back() = std::ranges::any_of(roots, &at::Tensor::requires_grad) ? 1 : 0;
  rank_.sequencer.together("backward", [&] { rank_.world.all_reduce(turns, comm::Combine::Max); });
  if (turns.back() == 0) {
    throw InputError("the loss does not depend on any trained parameter. Compute it with gradients enabled.");
  }

  std::vector<std::size_t> indices(inboxes_.size());
  std::iota(indices.begin(), indices.end(), 0);
  std::ranges::stable_sort(indices, {}, [&](std::size_t index) { return turns[index]; });
  order_.clear();
  for (const std::size_t index : indices) {
    if (turns[index] > 0) {
      order_.push_back(inboxes_[index]);
    }
  }
  last_node_.reset();
  held_on_device_ = 0;
}

void GradientFlow::arrive(Inbox& inbox, std::size_t parameter, at::Tensor gradient) {
  const std::scoped_lock lock(mutex_);
  if (!running_) {
    throw InputError(
        "a trained parameter got a gradient outside the engine. Call engine.backward(loss) in place of "
        "loss.backward().");
  }
  const std::optional<std::uint64_t> node = std::exchange(inbox.due[parameter], std::nullopt);
  // What one node delivers is on the device all at once anyway, so only gradients that outstay their node spill.
  if (!node || node != std::exchange(last_node_, node)) {
    spill();
  }
  inbox.outstanding -= node ? 1 : 0;
  if (gradient.defined()) {
    inbox.trained.members[parameter].touched = true;
    inbox.held.push_back({parameter, gradient.is_sparse() ? gradient.to_dense() : std::move(gradient)});
    held_on_device_ += device_bytes(inbox.held.back().values);
  }
  while (!order_.empty() && order_.front()->outstanding == 0) {
    submit(*order_.front());
    order_.pop_front();
  }
}

void GradientFlow::spill() {
  const auto too_much = [&] { return held_on_device_ > kBucketsHeld * largest_bucket_bytes_; };
  for (auto inbox = owned_inboxes_.rbegin(); inbox != owned_inboxes_.rend() && too_much(); ++inbox) {
    for (partition::Gradient& gradient : inbox->held) {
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

void GradientFlow::submit(Inbox& inbox) {
  const c10::NoGradGuard no_grad;
  for (const partition::Gradient& gradient : inbox.held) {
    held_on_device_ -= device_bytes(gradient.values);
  }
  inbox.trained.window.count(backwards_, loss_scale_);
  reducer_.submit(inbox.trained, std::exchange(inbox.held, {}), loss_scale_);
}

void GradientFlow::finish() {
  for (; !order_.empty(); order_.pop_front()) {
    submit(*order_.front());
  }
  // For each bucket the ranks learn whether any has late gradients, and which parameters have a gradient on any.
  std::vector<double> facts;
  for (const Inbox* inbox : inboxes_) {
    facts.push_back(inbox->held.empty() ? 0 : 1);
    for (const TrainedBucket::Member& member : inbox->trained.members) {
      facts.push_back(member.touched ? 1 : 0);
    }
  }
  rank_.sequencer.together("the end of backward", [&] { rank_.world.all_reduce(facts, comm::Combine::Max); });
  auto fact = facts.begin();
  for (Inbox* inbox : inboxes_) {
    if (*fact++ > 0) {
      submit(*inbox);
    }
    for (TrainedBucket::Member& member : inbox->trained.members) {
      member.touched = *fact++ > 0;
    }
  }
}

} // namespace dt::runtime
