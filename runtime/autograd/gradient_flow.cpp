#include "runtime/autograd/gradient_flow.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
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

void GradientFlow::backward(const Outlook& agreed, const Pass& pass) {
  ++backwards_;
  loss_scale_ = pass.loss_scale;
  completes_ = pass.complete;
  plan(agreed);
  running_ = true;
  try {
    if (std::ranges::any_of(pass.roots, &at::Tensor::requires_grad)) { // A rank may have skipped every trained layer.
      pass.run();
    }
    running_ = false;
    finish(pass.exposed);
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

GradientFlow::Outlook GradientFlow::foresee(const std::vector<at::Tensor>& roots) const {
  Outlook outlook{gradient_schedule(roots), std::vector<double>(inboxes_.size() + 1)};
  std::vector<std::pair<std::uint64_t, std::size_t>> last_nodes;
  for (std::size_t index = 0; index < inboxes_.size(); ++index) {
    std::optional<std::uint64_t> last;
    for (const auto& tap : inboxes_[index]->taps) {
      if (const auto found = outlook.schedule.find(tap->key()); found != outlook.schedule.end()) {
        last = std::min(last.value_or(found->second), found->second);
      }
    }
    if (last) {
      last_nodes.emplace_back(*last, index);
    }
  }
  std::ranges::sort(last_nodes, std::greater{});
  for (std::size_t turn = 0; turn < last_nodes.size(); ++turn) {
    outlook.turns[last_nodes[turn].second] = static_cast<double>(turn + 1);
  }
  outlook.turns.back() = std::ranges::any_of(roots, &at::Tensor::requires_grad) ? 1 : 0;
  return outlook;
}

void GradientFlow::plan(const Outlook& agreed) {
  const std::vector<double>& turns = agreed.turns;
  if (turns.back() == 0) {
    throw InputError("the loss does not depend on any trained parameter. Compute it with gradients enabled.");
  }
  for (Inbox& inbox : owned_inboxes_) {
    inbox.due.assign(inbox.taps.size(), std::nullopt);
    inbox.outstanding = 0;
    for (std::size_t parameter = 0; parameter < inbox.taps.size(); ++parameter) {
      if (const auto found = agreed.schedule.find(inbox.taps[parameter]->key()); found != agreed.schedule.end()) {
        inbox.due[parameter] = found->second;
        ++inbox.outstanding;
      }
    }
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
    spill(kBucketsHeld * largest_bucket_bytes_);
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

void GradientFlow::spill(std::int64_t bytes_kept) {
  const auto too_much = [&] { return held_on_device_ > bytes_kept; };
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

void GradientFlow::finish(bool exposed) {
  for (; !order_.empty(); order_.pop_front()) {
    submit(*order_.front());
  }
  bool waits = !rank_.world.has_peers();
  facts_.assign(inboxes_.size(), 0);
  for (std::size_t index = 0; index < inboxes_.size(); ++index) {
    TrainedBucket& trained = inboxes_[index]->trained;
    if (completes_) {
      reducer_.flush(trained);
    }
    facts_[index] = inboxes_[index]->held.empty() ? 0 : 1;
    // Another rank's late gradient could still make this backward a micro-batch of an optimizer that it has not
    // reached.
    waits = waits || facts_[index] > 0 || trained.window.last_backward != backwards_;
    for (const TrainedBucket::Member& member : trained.members) {
      facts_.push_back(member.touched ? 1 : 0);
      waits = waits || (exposed && !member.touched);
    }
  }
  facts_.push_back(waits ? 0 : 1);

  const auto share = [this] { rank_.world.all_reduce(facts_, comm::Combine::Max); };
  if (!waits) {
    sharing_facts_ = rank_.sequencer.join("the end of backward", share);
    awaits_conclusion_ = true;
    return;
  }
  rank_.sequencer.together("the end of backward", share);
  awaits_conclusion_ = true;
  if (facts_.back() == 0) {
    conclude();
    return;
  }
  // Reducing now would wait for a rank that has gone on, and that may be waiting for this one outside the engine.
  mark_touched();
  spill(0);
}

void GradientFlow::mark_touched() {
  std::size_t fact = inboxes_.size();
  for (Inbox* inbox : inboxes_) {
    for (TrainedBucket::Member& member : inbox->trained.members) {
      member.touched = facts_[fact++] > 0;
    }
  }
}

void GradientFlow::conclude() {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(awaits_conclusion_, false)) {
    return;
  }
  rank_.sequencer.wait(std::exchange(sharing_facts_, nullptr));
  mark_touched();
  const c10::InferenceMode as_in_backward(false); // The caller may be validating, and buffers outlive that.
  for (std::size_t index = 0; index < inboxes_.size(); ++index) {
    if (facts_[index] > 0) {
      submit(*inboxes_[index]);
      if (completes_) {
        reducer_.flush(inboxes_[index]->trained);
      }
    }
  }
}

} // namespace dt::runtime
