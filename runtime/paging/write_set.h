#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "runtime/paging/paged_storage.h"

// Note [Writes]
// A paged tensor's home may be spread over ranks that are reading it, and that may never make the same write. So a
// writer gets a copy of the tensor for itself, which stands in for the home until the ranks next meet and settle what
// was written. Where their values differ, those of the lowest rank that wrote count. Only weights that are one rank's
// business are written straight home.
//
// Note [Lockstep]
// Some code, such as an optimizer's step, is known to run the same operators on every rank. The ranks can then settle
// between any two operators. So the copies are kept on the device, for reading too, and go home whenever they outgrow
// a few buckets. Tensors that the code makes and keeps, as an optimizer makes its state, are paged out in the same way.
// That is how any optimizer runs unchanged on tensors that do not fit the device together.
namespace dt::runtime {

class WriteSet;

/// One paged tensor's values at home, as all ranks know them: a weight, a gradient, or a part of an optimizer's state.
class Slot {
 public:
  /// A key is a bucket's id, a parameter's index and a field, and is the same on every rank.
  using Key = std::array<std::int64_t, 3>;

  Slot(Key name, std::int64_t elements, at::ScalarType type) : key(name), numel(elements), dtype(type) {}
  virtual ~Slot() = default;
  Slot(const Slot&) = delete;
  Slot& operator=(const Slot&) = delete;

  /// Returns a flat copy on the CPU. One rank may call it alone.
  [[nodiscard]] virtual at::Tensor load() = 0;
  /// Joint. Ends whatever may be using the home, before the ranks meet to store.
  virtual void prepare_store() {}
  /// Keeps this rank's part of flat CPU `values`, which every rank has. No rank is using the home.
  virtual void store(const at::Tensor& values) = 0;
  /// This rank's copy no longer stands in for the home.
  virtual void after_copy() {}
  /// Makes the values zero without a copy, if it can.
  [[nodiscard]] virtual bool clear() { return false; }

  const Key key;
  const std::int64_t numel;
  const at::ScalarType dtype;
  /// This is null once the engine has ended.
  WriteSet* writes = nullptr;
};

/// The copies that stand in for paged tensors on this rank, and their way home.
class WriteSet {
 public:
  struct Callbacks {
    /// Waits until no transfer, reduction or update is in flight on this rank.
    std::function<void()> wait_for_homes;
    std::function<void()> after_stores;
  };

  WriteSet(const RankContext& rank, std::int64_t bucket_size, Callbacks callbacks)
      : rank_(rank), bucket_size_(bucket_size), callbacks_(std::move(callbacks)) {}
  ~WriteSet();
  WriteSet(const WriteSet&) = delete;
  WriteSet& operator=(const WriteSet&) = delete;

  /// Every rank enlists the same slots.
  void enlist(const std::shared_ptr<Slot>& slot);

  /// Comes before an outermost operator with these arguments. Sends copies home if that is due, and can be done.
  void make_room(std::span<const TensorUse> uses);
  /// Gives the storage a copy to stand for, if it needs one. Returns whether it does.
  bool check_out(const TensorUse& use);
  /// Makes `values`, which may be anywhere, this rank's write to the slot.
  void offer(const std::shared_ptr<Slot>& slot, const at::Tensor& values);
  /// Forgets this rank's write to the slot, and leaves its storage as it is.
  void discard(const Slot& slot);

  [[nodiscard]] bool has_writes();
  /// Collective. Makes every rank's writes everyone's. A rank that `holds_back` keeps its own for the next time.
  void settle(bool holds_back = false);

  /// See Note [Lockstep]. It holds for the calling thread. Writes must have been settled before it begins.
  void set_lockstep(bool on);
  /// Returns the write set that this thread is in lockstep for, or null.
  [[nodiscard]] static WriteSet* in_lockstep();
  /// In lockstep, notes an operator's result. An alias counts too, since it may outlive the original.
  void note_result(const at::Tensor& tensor);
  /// Collective, in lockstep. Pages out the oldest results that are still alive, if those take too much room.
  void page_out_results();
  /// Collective, in lockstep. Moves an ordinary tensor to host memory that a machine's ranks share, and leaves it paged
  /// in place. It does nothing to a tensor that is small, has views, or has a home already.
  void page_out(const at::Tensor& tensor);

 private:
  struct Copy {
    std::shared_ptr<Slot> slot;
    /// This is null for values that were offered.
    c10::intrusive_ptr<PagedStorage> storage;
    at::Tensor values;
    bool written = false;
  };

  [[nodiscard]] bool needs_copy(const TensorUse& use) const;
  void add(PagedStorage& storage, const at::Tensor& values, bool written);
  void make_room(std::int64_t incoming, std::int64_t largest);
  [[nodiscard]] std::int64_t room_for(std::int64_t largest) const;
  [[nodiscard]] bool can_page_out(const at::Tensor& tensor) const;
  void store_all(const std::map<Slot::Key, Copy>& own);

  RankContext rank_;
  std::int64_t bucket_size_;
  Callbacks callbacks_;
  bool lockstep_ = false;
  std::deque<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> results_;
  std::int64_t paged_out_ = 0;

  std::mutex mutex_; // Backward may run on several threads.
  std::map<Slot::Key, std::weak_ptr<Slot>> slots_;
  std::size_t slots_after_pruning_ = 0;
  std::map<Slot::Key, Copy> copies_;
  std::int64_t copied_bytes_ = 0;
};

} // namespace dt::runtime
