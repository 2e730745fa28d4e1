#include "runtime/paging/write_set.h"

#include <ATen/ops/empty.h>
#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "comm/sharing.h"

namespace dt::runtime {
namespace {

/// An optimizer works on a weight, its gradient and a few arrays of state at once, so this many copies of one size
/// stay.
constexpr std::int64_t kCopiesOfOneSize = 6;
/// A smaller tensor stays on the device, since it would take a whole page of the host.
constexpr std::size_t kLeastPagedOutBytes = 4096;

/// What a rank tells the others of one tensor that it has written.
struct Announcement {
  Slot::Key key;
  std::int64_t numel;
  std::int64_t dtype;
  std::uint64_t checksum;
};

/// A whole tensor in host memory. Ranks that share the memory all store the same bytes, so none depends on another
/// still having the tensor.
class HostSlot final : public Slot {
 public:
  HostSlot(Key name, at::Tensor memory)
      : Slot(name, memory.numel(), memory.scalar_type()), memory_(std::move(memory)) {}

  [[nodiscard]] at::Tensor load() override { return memory_.clone(); }
  void store(const at::Tensor& values) override { memory_.copy_(values); }

 private:
  at::Tensor memory_;
};

thread_local WriteSet* lockstep_of_thread = nullptr;

} // namespace

WriteSet::~WriteSet() {
  if (in_lockstep() == this) {
    set_lockstep(false);
  }
  for (const auto& [key, known] : slots_) {
    if (const auto slot = known.lock()) {
      slot->writes = nullptr;
    }
  }
}

void WriteSet::enlist(const std::shared_ptr<Slot>& slot) {
  const std::scoped_lock lock(mutex_);
  if (slots_.size() > 2 * slots_after_pruning_) {
    std::erase_if(slots_, [](const auto& entry) { return entry.second.expired(); });
    slots_after_pruning_ = slots_.size();
  }
  slot->writes = this;
  slots_[slot->key] = slot;
}

WriteSet* WriteSet::in_lockstep() {
  return lockstep_of_thread;
}

void WriteSet::set_lockstep(bool on) {
  lockstep_ = on;
  lockstep_of_thread = on ? this : nullptr;
  results_.clear();
  c10::impl::tls_set_dispatch_key_included(kPagingKey, on); // The hook must see the results of all operators.
}

std::int64_t WriteSet::room_for(std::int64_t largest) const {
  return std::max(2 * bucket_size_, kCopiesOfOneSize * largest);
}

bool WriteSet::needs_copy(const TensorUse& use) const {
  const Bucket* weights = use.storage->bucket;
  if (weights == nullptr) {
    return use.written || lockstep_;
  }
  return (lockstep_ && weights->trained) || (use.written && rank_.world.size() > 1);
}

void WriteSet::make_room(std::span<const TensorUse> uses) {
  std::int64_t incoming = 0;
  std::int64_t largest = 0;
  for (const TensorUse& use : uses) {
    const auto bytes = static_cast<std::int64_t>(use.storage->nbytes());
    incoming += use.storage->slot && needs_copy(use) && !use.storage->stands_for().defined() ? bytes : 0;
    largest = std::max(largest, bytes);
  }
  make_room(incoming, largest);
}

void WriteSet::make_room(std::int64_t incoming, std::int64_t largest) {
  const bool can_settle = lockstep_ || rank_.world.size() == 1;
  if (can_settle && incoming > 0 && copied_bytes_ + incoming > room_for(largest)) {
    settle();
  }
}

bool WriteSet::check_out(const TensorUse& use) {
  PagedStorage& storage = *use.storage;
  if (!needs_copy(use)) {
    return false;
  }
  at::Tensor values = storage.stands_for();
  if (!values.defined()) {
    const PlainTensors plain;
    Slot& slot = *storage.slot;
    values = lockstep_ ? at::empty({slot.numel}, at::TensorOptions(storage.device()).dtype(slot.dtype))
                       : rank_.memory.on_host(Purpose::WrittenWeights, slot.numel, slot.dtype, offload::Pinned::No);
    rank_.memory.access([&] { values.copy_(slot.load()); });
  }
  add(storage, values, use.written);
  return true;
}

void WriteSet::add(PagedStorage& storage, const at::Tensor& values, bool written) {
  const bool fresh = !storage.stands_for().defined();
  if (fresh) {
    storage.stand_for(values, storage.slot->dtype);
  }
  const std::scoped_lock lock(mutex_);
  copied_bytes_ += fresh ? static_cast<std::int64_t>(values.nbytes()) : 0;
  Copy& copy = copies_[storage.slot->key];
  copy = {storage.slot, c10::intrusive_ptr<PagedStorage>::reclaim_copy(&storage), values, copy.written || written};
}

void WriteSet::offer(const std::shared_ptr<Slot>& slot, const at::Tensor& values) {
  const std::scoped_lock lock(mutex_);
  copies_[slot->key] = {slot, {}, values, true};
}

void WriteSet::discard(const Slot& slot) {
  const std::scoped_lock lock(mutex_);
  if (const auto copy = copies_.extract(slot.key); copy && copy.mapped().storage) {
    copied_bytes_ -= static_cast<std::int64_t>(copy.mapped().values.nbytes());
  }
}

bool WriteSet::has_writes() {
  const std::scoped_lock lock(mutex_);
  return !copies_.empty();
}

void WriteSet::settle(bool holds_back) {
  const PlainTensors plain;
  std::map<Slot::Key, Copy> own;
  if (!holds_back) {
    const std::scoped_lock lock(mutex_);
    own = copies_;
  }
  store_all(own);
  for (const auto& [key, copy] : own) {
    discard(*copy.slot);
    if (copy.storage) {
      copy.storage->stand_for({}, copy.slot->dtype);
      copy.slot->after_copy();
    }
  }
  callbacks_.after_stores();
  rank_.sequencer.together("the end of settling writes"); // Otherwise a rank could gather half-written homes.
}

void WriteSet::store_all(const std::map<Slot::Key, Copy>& own) {
  comm::World& world = rank_.world;
  const auto on_host = [&](const Copy& copy) {
    return copy.values.to(at::kCPU, copy.slot->dtype).contiguous().view(-1);
  };
  std::string told;
  for (const auto& [key, copy] : own) {
    Announcement announcement{key, copy.slot->numel, static_cast<std::int64_t>(copy.slot->dtype), 0};
    if (copy.written && !lockstep_ && world.has_peers()) {
      const at::Tensor values = on_host(copy);
      announcement.checksum = XXH3_64bits(values.const_data_ptr(), values.nbytes());
    }
    told.append(reinterpret_cast<const char*>(&announcement), copy.written ? sizeof(announcement) : 0);
  }
  std::vector<std::string> heard;
  rank_.sequencer.together("settling writes", [&] { heard = world.all_gather_text(told); });

  struct Write {
    Announcement first;
    int writer = 0;
    int agreeing = 0;
    std::shared_ptr<Slot> slot;
  };
  std::map<Slot::Key, Write> all;
  for (int rank = 0; rank < world.size(); ++rank) {
    for (std::size_t offset = 0; offset < heard[rank].size(); offset += sizeof(Announcement)) {
      Announcement announcement{};
      std::memcpy(&announcement, heard[rank].data() + offset, sizeof(announcement));
      Write& write = all.try_emplace(announcement.key, Write{announcement, rank}).first->second;
      write.agreeing += announcement.checksum == write.first.checksum ? 1 : 0;
    }
  }
  if (all.empty()) {
    return;
  }
  for (auto& [key, write] : all) {
    write.slot = slots_[key].lock();
    if (write.slot) {
      write.slot->prepare_store();
    }
  }
  rank_.sequencer.together("storing writes");
  callbacks_.wait_for_homes();

  for (const auto& [key, write] : all) {
    const bool needs_broadcast = write.agreeing < world.size();
    const at::Tensor values = !needs_broadcast || write.writer == world.rank()
                                  ? on_host(own.at(key))
                                  : at::empty({write.first.numel}, static_cast<at::ScalarType>(write.first.dtype));
    if (needs_broadcast) {
      rank_.sequencer.together("sharing a written tensor", [&, root = write.writer] {
        world.broadcast({static_cast<std::byte*>(values.data_ptr()), values.nbytes()}, root);
      });
    }
    if (write.slot) {
      write.slot->store(values);
    }
  }
}

bool WriteSet::can_page_out(const at::Tensor& tensor) const {
  const PagedStorage* paged = PagedStorage::of(tensor);
  const bool gains_nothing = rank_.device.id().is_cpu() && rank_.world.size() == 1;
  return !gains_nothing && tensor.defined() && tensor.layout() == at::kStrided &&
         tensor.nbytes() >= kLeastPagedOutBytes && tensor.device() == rank_.device.id() && !tensor.requires_grad() &&
         !tensor.is_inference() && !tensor.key_set().has(c10::DispatchKey::Python) && covers_storage(tensor) &&
         (paged == nullptr || !paged->slot);
}

void WriteSet::note_result(const at::Tensor& tensor) {
  const auto is_it = [&](const auto& result) { return result._unsafe_get_target() == tensor.unsafeGetTensorImpl(); };
  if (can_page_out(tensor) && std::ranges::none_of(results_, is_it)) {
    results_.emplace_back(tensor.getIntrusivePtr());
  }
}

void WriteSet::page_out_results() {
  std::erase_if(results_, [](const auto& result) { return result.expired(); });
  std::vector<at::Tensor> alive;
  std::int64_t bytes = 0;
  std::int64_t largest = 0;
  for (const auto& result : results_) {
    const auto size = static_cast<std::int64_t>(alive.emplace_back(result.lock()).nbytes());
    bytes += size;
    largest = std::max(largest, size);
  }
  for (auto oldest = alive.begin(); bytes > room_for(largest); ++oldest) {
    bytes -= static_cast<std::int64_t>(oldest->nbytes());
    results_.pop_front();
    page_out(*oldest);
  }
}

void WriteSet::page_out(const at::Tensor& tensor) {
  if (!can_page_out(tensor) || tensor.storage().use_count() > 1) {
    return;
  }
  const auto bytes = static_cast<std::int64_t>(tensor.nbytes());
  const PlainTensors plain;
  make_room(bytes, bytes);
  std::optional<SharedFile> file;
  rank_.sequencer.together(c10::str("paging out a tensor of ", bytes, " bytes"), [&] {
    file = rank_.world.has_peers() ? comm::share_on_machine(rank_.world, offload::Memory::whole_pages(bytes))
                                   : std::nullopt;
  });
  const at::ScalarType dtype = tensor.scalar_type();
  const auto slot = std::make_shared<HostSlot>(
      Slot::Key{-1, paged_out_++, 0},
      file ? rank_.memory.shared(Purpose::OptimizerState, tensor.numel(), dtype, offload::Pinned::No, *file, 0,
                                 rank_.world.local_size())
           : rank_.memory.on_host(Purpose::OptimizerState, tensor.numel(), dtype, offload::Pinned::No));
  enlist(slot);
  const at::Tensor values = (PagedStorage::of(tensor) != nullptr ? tensor.clone() : tensor.tensor_data()).view(-1);
  const auto storage = PagedStorage::install(tensor, dtype, rank_.device.id());
  storage->attach(slot);
  add(*storage, values, /*written=*/true);
}

} // namespace dt::runtime
