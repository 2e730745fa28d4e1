#include "runtime/autograd/saved_activations.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "runtime/paging/paged_storage.h"

namespace dt::runtime {
namespace {

/// A shortage frees at least this part of the budget, since each one makes the allocator wait for the device.
constexpr std::int64_t kLeastFreedDivisor = 16;
/// What can move is looked for whenever this part of the budget has been saved.
constexpr std::int64_t kLookDivisor = 64;

} // namespace

class SavedActivations::Saved final : public interop::SavedTensor {
 public:
  Saved(const at::Tensor& saved, bool as_it_is)
      : tensor{as_it_is ? saved : saved.tensor_data()},
        counter_(saved.unsafeGetTensorImpl()->version_counter()),
        version_(counter_.current_version()) {}

  [[nodiscard]] bool is_unchanged() const { return counter_.current_version() == version_; }

  // Autograd leaves this check to the hooks.
  [[nodiscard]] at::Tensor get() override {
    TORCH_CHECK(is_unchanged(),
                "one of the variables needed for gradient computation has been modified by an inplace operation: it is "
                "at version ",
                counter_.current_version(), "; expected version ", version_,
                " instead. Hint: enable anomaly detection to find the operation that failed to compute its gradient, "
                "with torch.autograd.set_detect_anomaly(True).");
    std::vector<at::Tensor> values = tensor;
    if (!values.front().defined()) {
      stowed->give_back(values);
    }
    return values.front();
  }

  /// It has one entry, which is undefined once the values are on the host.
  std::vector<at::Tensor> tensor;
  std::shared_ptr<StowedInputs> stowed;

 private:
  c10::VariableVersion counter_;
  std::uint32_t version_;
};

SavedActivations::SavedActivations(const RankContext& rank, HostActivations& host, Offload where)
    : rank_(rank), host_(host), may_move_(where != Offload::None && !rank.device.id().is_cpu()) {
  if (where == Offload::Cpu) {
    room_ = 0;
  }
}

std::shared_ptr<interop::SavedTensor> SavedActivations::save(const at::Tensor& tensor, bool is_parameter) {
  auto saved = std::make_shared<Saved>(tensor, is_parameter);
  is_used_ = true;
  if (!may_move_ || is_parameter || tensor.key_set().has(c10::DispatchKey::Python) ||
      !HostActivations::is_worth_stowing(tensor, rank_.device.id())) {
    return saved;
  }
  const std::scoped_lock lock(mutex_);
  if (on_device_.size() > 2 * size_after_pruning_) {
    std::erase_if(on_device_, [](const auto& each) { return each.expired(); });
    size_after_pruning_ = on_device_.size();
  }
  on_device_.push_back(saved);
  saved_since_look_ += static_cast<std::int64_t>(tensor.nbytes());
  if (room_ && saved_since_look_ > rank_.device.backend().budget.value_or(0) / kLookDivisor) {
    saved_since_look_ = 0;
    finish_moves();
    move_beyond(find_movable(), *room_);
  }
  return saved;
}

bool SavedActivations::give_way(std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  const bool has_freed = finish_moves();
  const std::vector<Group> movable = find_movable();
  if (movable.empty()) {
    return has_freed;
  }
  std::int64_t room = -std::max(bytes, rank_.device.backend().budget.value_or(0) / kLeastFreedDivisor);
  for (const Group& group : movable) {
    room += group.bytes;
  }
  room_ = std::clamp<std::int64_t>(room, 0, room_.value_or(std::max<std::int64_t>(room, 0)));
  move_beyond(movable, *room_);
  return finish_moves() || has_freed;
}

std::vector<SavedActivations::Group> SavedActivations::find_movable() {
  std::erase_if(on_device_, [](const auto& each) {
    const auto saved = each.lock();
    return !saved || saved->stowed || !saved->is_unchanged();
  });
  std::vector<Group> groups;
  std::unordered_map<const c10::StorageImpl*, std::size_t> places;
  for (const auto& each : on_device_) {
    if (auto saved = each.lock()) {
      const c10::Storage& storage = saved->tensor.front().storage();
      const auto [place, is_new] = places.try_emplace(storage.unsafeGetStorageImpl(), groups.size());
      if (is_new) {
        groups.push_back({static_cast<std::int64_t>(storage.nbytes())});
      }
      groups[place->second].members.push_back(std::move(saved));
    }
  }
  std::erase_if(groups, [](const Group& group) {
    return group.members.front()->tensor.front().storage().use_count() > group.members.size();
  });
  return groups;
}

void SavedActivations::move_beyond(const std::vector<Group>& movable, std::int64_t room) {
  for (const Group& group : movable) {
    room -= group.bytes;
  }
  for (auto group = movable.begin(); group != movable.end() && room < 0; room += group++->bytes) {
    for (const std::shared_ptr<Saved>& saved : group->members) {
      saved->stowed = host_.stow_here(saved->tensor);
      leaving_.push_back(saved);
    }
  }
}

bool SavedActivations::finish_moves() {
  bool has_freed = false;
  for (const auto& each : std::exchange(leaving_, {})) {
    if (const auto saved = each.lock(); saved && saved->stowed && saved->is_unchanged()) {
      saved->stowed->take_from(saved->tensor);
      has_freed = true;
    }
  }
  return has_freed;
}

} // namespace dt::runtime
