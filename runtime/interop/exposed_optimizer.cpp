#include "runtime/interop/exposed_optimizer.h"

#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include <algorithm>
#include <span>
#include <utility>

#include "dt/errors.h"

namespace dt::runtime {
namespace {

// These are the entries of ExposedOptimizer::look. What clears more is larger.
constexpr double kKept = 0;
constexpr double kZeroed = 1;
constexpr double kDropped = 2;

Range own_part(const TrainedBucket& trained, std::size_t index) {
  return trained.bucket.parameters[index].range.intersect(trained.bucket.shard);
}

void write_zeros(TrainedBucket& trained, Range range) {
  if (!range.empty()) {
    trained.state->write_gradient(range, at::zeros({1}).expand({range.size()}));
  }
}

} // namespace

class ExposedOptimizer::GradientSlot final : public Slot {
 public:
  GradientSlot(ExposedOptimizer& owner, Entry& entry)
      : Slot({entry.trained.bucket.id, static_cast<std::int64_t>(entry.index), partition::kGradientField},
             entry.parameter().range.size(), entry.trained.bucket.dtype),
        owner_(owner),
        entry_(entry) {}

  [[nodiscard]] at::Tensor load() override {
    TrainedBucket& trained = entry_.trained;
    owner_.refuse_during_backward("an accumulated gradient cannot be used");
    owner_.parts_.flow.conclude();
    if (!entry_.zeroed && trained.local_sum_pending) {
      throw InputError(
          "at this ZeRO stage each rank keeps its gradients to itself until a step's last micro-batch, so they cannot "
          "be used before it. Pass --zero_stage 2.");
    }
    if (entry_.zeroed || !trained.reduced) {
      return at::zeros({numel}, dtype);
    }
    owner_.parts_.reducer.drain();
    const at::Tensor stored = owner_.parts_.fetcher.values(trained.bucket, entry_.index, partition::kGradientField);
    const double factor = trained.clip / trained.window.loss_scale;
    return (factor == 1 ? stored : stored.to(at::kFloat).mul_(factor)).to(dtype);
  }

  void prepare_store() override { owner_.parts_.reducer.flush(entry_.trained); }

  void store(const at::Tensor& values) override {
    TrainedBucket& trained = entry_.trained;
    owner_.open_gradient(trained);
    if (const Range own = own_part(trained, entry_.index); !own.empty()) {
      const at::Tensor part = values.narrow(0, own.begin - entry_.parameter().range.begin, own.size());
      trained.state->write_gradient(own, part.to(at::kFloat).mul(trained.window.loss_scale));
    }
    entry_.zeroed = false;
    if (!std::exchange(entry_.member().touched, true) && entry_.is_attached() && !entry_.grad().defined()) {
      entry_.grad() = owner_.show(entry_.gradient, entry_.parameter().tensor.sizes());
    }
  }

  [[nodiscard]] bool clear() override {
    owner_.refuse_during_backward("an accumulated gradient cannot be cleared");
    return entry_.zeroed = true;
  }

 private:
  ExposedOptimizer& owner_;
  Entry& entry_;
};

class ExposedOptimizer::StateSlot final : public Slot {
 public:
  StateSlot(ExposedOptimizer& owner, Entry& entry, std::size_t index, const StateArray& array)
      : Slot({entry.trained.bucket.id, static_cast<std::int64_t>(entry.index),
              partition::kFirstArrayField + static_cast<std::int64_t>(index)},
             offload::round_up(entry.parameter().range.size(), array.block) / array.block, array.dtype),
        owner_(owner),
        entry_(entry),
        index_(index),
        block_(array.block) {}

  [[nodiscard]] at::Tensor load() override {
    return owner_.parts_.fetcher.values(entry_.trained.bucket, entry_.index, static_cast<int>(key.back()));
  }

  void store(const at::Tensor& values) override {
    entry_.trained.bucket.await_saved();
    if (const Range own = own_part(entry_.trained, entry_.index); !own.empty()) {
      const Range entries = own.within(entry_.parameter().range);
      entry_.trained.state->write_array(
          index_, own, values.slice(0, entries.begin / block_, offload::round_up(entries.end, block_) / block_));
    }
  }

 private:
  ExposedOptimizer& owner_;
  Entry& entry_;
  std::size_t index_;
  std::int64_t block_;
};

bool ExposedOptimizer::Entry::is_own(const at::Tensor& tensor) const {
  return tensor.defined() && gradient.storage && PagedStorage::of(tensor) == gradient.storage.get() &&
         covers_storage(tensor);
}

ExposedOptimizer::ExposedOptimizer(const Parts& parts, ShardedOptimizer& optimizer)
    : parts_(parts), optimizer_(optimizer) {
  const std::vector<StateArray> arrays = optimizer.rule().arrays();
  for (TrainedBucket& trained : optimizer.buckets()) {
    for (std::size_t index = 0; index < trained.members.size(); ++index) {
      Entry& entry = entries_.emplace_back(Entry{trained, index});
      by_parameter_[entry.parameter().tensor.unsafeGetTensorImpl()] = &entry;
      entry.gradient.slot = std::make_shared<GradientSlot>(*this, entry);
      parts_.writes.enlist(entry.gradient.slot);
      for (const StateArray& array : arrays) {
        entry.state.push_back({std::make_shared<StateSlot>(*this, entry, entry.state.size(), array)});
        parts_.writes.enlist(entry.state.back().slot);
      }
    }
  }
}

ExposedOptimizer::~ExposedOptimizer() {
  const auto end = [&](const Shown& shown) {
    parts_.writes.discard(*shown.slot);
    if (shown.storage && shown.storage->slot) {
      shown.storage->make_empty("this gradient or optimizer state has ended with its optimizer. Clone it before that.");
    }
  };
  for (const Entry& entry : entries_) {
    end(entry.gradient);
    std::ranges::for_each(entry.state, end);
  }
}

ExposedOptimizer::Entry& ExposedOptimizer::entry_of(const at::Tensor& parameter) {
  const auto found = by_parameter_.find(parameter.unsafeGetTensorImpl());
  if (found == by_parameter_.end()) {
    throw InputError("this optimizer does not train that tensor. Pass one of its own parameters.");
  }
  return *found->second;
}

void ExposedOptimizer::refuse_during_backward(const char* what) const {
  if (in_backward_) {
    throw InputError(
        fmt::format("{} while backward is running, as in a hook. Do it once backward has returned.", what));
  }
}

void ExposedOptimizer::retire(Shown& shown) const {
  if (const auto storage = std::move(shown.storage)) {
    parts_.writes.discard(*shown.slot);
    if (storage.use_count() > 1) {
      storage->leave_home();
    }
  }
}

at::Tensor ExposedOptimizer::show(Shown& shown, at::IntArrayRef sizes) const {
  retire(shown);
  const at::Tensor tensor = PagedStorage::make_tensor(sizes, shown.slot->dtype, parts_.rank.device.id());
  shown.storage = c10::intrusive_ptr<PagedStorage>::reclaim_copy(PagedStorage::of(tensor));
  shown.storage->attach(shown.slot);
  return tensor;
}

void ExposedOptimizer::open_gradient(TrainedBucket& trained) const {
  if (trained.window.micro_batches == 0) {
    trained.window.count(/*backward=*/-1, parts_.loss_scale.value());
  }
  if (!std::exchange(trained.reduced, true)) {
    write_zeros(trained, trained.bucket.shard);
  }
  trained.apply_clip();
}

void ExposedOptimizer::look(std::vector<double>& cleared, bool holds_back) {
  refuse_during_backward("an optimizer cannot step, nor gradients be clipped,");
  for (Entry& entry : entries_) {
    const at::Tensor held = entry.is_attached() ? entry.grad() : at::Tensor();
    if (!holds_back && !entry.is_own(held)) {
      retire(entry.gradient);
      if (held.defined() && held.numel() == entry.gradient.slot->numel) {
        const at::Tensor values = held.is_sparse() ? held.detach().to_dense() : held.detach();
        // A paged tensor might change while the ranks store.
        parts_.writes.offer(entry.gradient.slot, PagedStorage::of(values) != nullptr ? values.cpu().clone() : values);
      }
    }
    const double done = held.defined() ? (entry.zeroed ? kZeroed : kKept) : kDropped;
    cleared.push_back(holds_back || !entry.member().touched ? kKept : done);
  }
}

const double* ExposedOptimizer::clear(const double* cleared) {
  auto entry = entries_.begin();
  bool any_left = false;
  for (TrainedBucket& trained : optimizer_.buckets()) {
    const std::span facts(std::exchange(cleared, cleared + trained.members.size()), trained.members.size());
    bool keeps_some = false;
    for (std::size_t index = 0; index < facts.size(); ++index) {
      keeps_some = keeps_some || (trained.members[index].touched && facts[index] == kKept);
    }
    if (!keeps_some) {
      trained.forget_gradient();
    }
    if (std::ranges::max(facts) > kKept) { // The host worker may still be reading what is to be overwritten.
      parts_.reducer.flush(trained);
      parts_.reducer.drain();
      parts_.rank.worker.finish_all();
    }
    for (const double fact : facts) {
      if (fact > kKept) {
        entry->zeroed = false;
        write_zeros(trained, trained.reduced ? own_part(trained, entry->index) : Range());
      }
      if (fact == kDropped) {
        entry->member().touched = false;
        if (entry->is_attached()) {
          entry->grad().reset();
        }
        parts_.writes.discard(*entry->gradient.slot);
        if (const auto storage = std::move(entry->gradient.storage)) {
          storage->make_empty("another rank has set this gradient to None. Clear gradients on all ranks alike.");
        }
      }
      ++entry;
    }
    any_left = any_left || keeps_some;
  }
  if (!any_left) {
    optimizer_.window() = {};
  }
  return cleared;
}

void ExposedOptimizer::before_backward() {
  for (Entry& entry : entries_) {
    entry.set_aside = entry.is_attached() ? std::exchange(entry.grad(), {}) : at::Tensor();
  }
  in_backward_ = true;
}

void ExposedOptimizer::after_backward() {
  const PlainTensors plain;
  in_backward_ = false;
  for (Entry& entry : entries_) {
    if (!entry.is_attached()) {
      continue;
    }
    const at::Tensor& held = entry.grad() = std::exchange(entry.set_aside, {});
    if (entry.member().touched && !held.defined()) {
      entry.grad() = show(entry.gradient, entry.parameter().tensor.sizes());
    } else if (entry.member().touched && !entry.is_own(held)) { // PyTorch accumulates into what was assigned.
      held.copy_(entry.gradient.slot->load().view(held.sizes()));
    }
  }
}

void ExposedOptimizer::after_clipping(const std::function<bool(const Parameter&)>& is_clipped, double factor) {
  const c10::NoGradGuard no_grad;
  for (const Entry& entry : entries_) {
    if (const at::Tensor& held = entry.grad();
        entry.is_attached() && held.defined() && !entry.is_own(held) && is_clipped(entry.parameter())) {
      held.mul_(factor);
    }
  }
}

void ExposedOptimizer::choose(std::vector<OptimizerOptions> groups, const std::vector<interop::Stepping>& parameters) {
  for (const Entry& entry : entries_) {
    entry.member().group.reset();
  }
  if (!groups.empty()) {
    optimizer_.groups() = std::move(groups);
  }
  for (const auto& [parameter, group, steps] : parameters) {
    const Entry& entry = entry_of(parameter);
    if (group >= optimizer_.groups().size() || steps < 0) {
      throw InputError(
          fmt::format("a parameter cannot step in group {} after {} steps. Both count from 0.", group, steps));
    }
    entry.member().group = group;
    entry.member().steps = steps;
    if (entry.member().touched && !entry.trained.reduced && !entry.trained.local_sum_pending) { // It is all zeros.
      parts_.rank.worker.finish_all();
      open_gradient(entry.trained);
    }
  }
}

std::map<std::string, at::Tensor> ExposedOptimizer::state_of(const at::Tensor& parameter) {
  Entry& entry = entry_of(parameter);
  std::map<std::string, at::Tensor> state;
  auto shown = entry.state.begin();
  for (const StateArray& array : optimizer_.rule().arrays()) {
    state[array.name] = array.block == 1 ? show(*shown, parameter.sizes()) : show(*shown, {shown->slot->numel});
    ++shown;
  }
  return state;
}

std::int64_t ExposedOptimizer::steps_of(const at::Tensor& parameter) {
  return entry_of(parameter).member().steps;
}

void ExposedOptimizer::assign(const at::Tensor& parameter, const at::Tensor& values) {
  refuse_during_backward("a trained weight cannot be assigned");
  const c10::NoGradGuard no_grad;
  Entry& entry = entry_of(parameter);
  Bucket& bucket = entry.trained.bucket;
  if (values.scalar_type() != bucket.dtype || values.numel() != entry.parameter().range.size()) {
    throw InputError("a trained weight keeps its size and type. Release it before you change those.");
  }
  PagedStorage& old = storage_of(entry.parameter());
  const bool attached = entry.is_attached();
  if (attached && PagedStorage::of(values) == &old && covers_storage(values)) {
    return;
  }
  // The engine has one reference to the storage, and a copy that stands in for it has another.
  const auto known = 1 + static_cast<std::size_t>(attached) + static_cast<std::size_t>(old.stands_for().defined());
  if (!attached || entry.parameter().storage.use_count() > known) {
    old.leave_home(); // Views of the old data keep the old values.
    parts_.pager.evict(bucket);
    parts_.pager.attach(bucket, entry.index, /*guard_address=*/false);
    parts_.flow.retap(entry.trained, entry.index);
  }
  parameter.variable_data().copy_(values);
}

} // namespace dt::runtime
