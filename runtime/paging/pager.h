#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "offload/shortage.h"
#include "offload/slab.h"
#include "partition/weight_fetcher.h"
#include "runtime/paging/forecast.h"
#include "runtime/paging/write_set.h"
#include "runtime/vocabulary.h"

namespace dt::runtime {

/// Decides which buckets are on the device. It fetches ahead of the forecast, and evicts what is needed latest; a wrong
/// forecast only costs time.
class Pager final : public PageSource {
 public:
  Pager(const RankContext& rank, partition::WeightFetcher& fetcher, WriteSet& writes, std::int64_t bucket_size);

  void add(Bucket& bucket);
  void remove(Bucket& bucket);

  void attach(Bucket& bucket, std::size_t parameter, bool guard_address) override;
  void acquire(Bucket& bucket) override;
  void release(Bucket& bucket) noexcept override;
  void before_write(Bucket& bucket, std::size_t parameter) override;
  void write_back(Bucket& bucket, std::size_t parameter) override;

  /// Drops the bucket's copy on the device, and any request for one.
  void evict(Bucket& bucket);
  void evict_all();
  /// Returns the bucket's copy on the device, if work on the current stream may update it in place. Otherwise evicts
  /// it.
  [[nodiscard]] at::Tensor lend_or_evict(Bucket& bucket);
  /// Notes that an optimizer steps here. Trained weights are not fetched across such a point.
  void mark_step();
  /// Counts the calls of acquire() with gradients enabled, which a validation does not make.
  [[nodiscard]] std::int64_t uses() const { return uses_; }

  /// Goes back to the least room in which transfers still overlap arithmetic. Waits for the device.
  void shrink();
  /// Does that only if the buckets that have been added since need more than that least room. Returns whether they do.
  bool fit();
  /// Frees what grow() took, unless an operator is using it. It may be called from inside an allocation.
  [[nodiscard]] offload::Answer drop_cache();
  /// Takes up to `bytes` more, to keep weights between their uses.
  void grow(std::int64_t bytes);

  /// Keeps weights in an optimizer's gradient `memory`, which is idle from here, after its update, until recall(). That
  /// is taken up only if the last step's first gradient came late, as it does for a model that feeds a frozen one.
  void borrow(offload::Slab memory);
  /// Comes before a step's first gradient is written to `memory`. The current stream then has it to itself.
  void recall(const at::Tensor& memory);

 private:
  class WeightSlot;

  enum class State : std::uint8_t {
    Absent,
    /// It has its place, but an update is still changing its home, or it is still being read from a disk.
    Placed,
    Arriving,
    Present,
  };
  struct Residence {
    Bucket* bucket = nullptr;
    State state = State::Absent;
    offload::Slab* slab = nullptr;
    std::int64_t offset = 0;
    at::Tensor whole;
    /// What a write to its place must wait for.
    offload::Fences guards;
    partition::Sequencer::Ticket ticket;
    offload::Fence ready;
    /// The streams that have waited for `ready`, and so may be reading.
    std::vector<c10::Stream> readers;
    int holders = 0;
    /// An operator wrote to this copy, which may so differ from what the ranks' homes hold.
    bool written = false;
    std::int64_t last_wanted = 0;
  };
  /// A bucket that the forecast expects.
  struct Expected {
    Residence* residence;
    /// Only buckets needed later than this may leave for it.
    std::int64_t displaces_after;
  };

  [[nodiscard]] bool place(Residence& residence, std::int64_t displaces_after, bool may_borrow);
  void empty(const offload::Slab& slab);
  [[nodiscard]] std::int64_t needed_in(const Residence& residence) const;
  void bring(Residence& residence, bool news);
  void launch(Residence& residence);
  void arrive(Residence& residence);
  void evict(Residence& residence);
  /// Shows the buckets of the next `events`, with their places among them, until `visit` returns false.
  template <typename Visit>
  void foresee(int current, std::size_t events, const Visit& visit);
  [[nodiscard]] std::vector<Expected> upcoming(int current);
  void prefetch(int current);
  void read_ahead(const Residence& current);
  /// The device must be done with the home. `masters` are those from before the write, if the home may have lost them.
  void store(Bucket& bucket, std::size_t parameter, const at::Tensor& weights, const at::Tensor& masters = {}) const;
  void add_slab(Purpose purpose, std::int64_t bytes);
  [[nodiscard]] std::int64_t paged_bytes() const;
  /// The least room in which transfers still overlap arithmetic.
  [[nodiscard]] std::int64_t least_room() const;

  RankContext rank_;
  partition::WeightFetcher& fetcher_;
  WriteSet& writes_;
  std::int64_t bucket_size_;

  std::recursive_mutex mutex_; // Backward may run on several threads, and an allocation may call drop_cache().
  std::map<int, Residence> residences_;
  /// This many of them are arriving or present. If that is all, there is nothing to foresee.
  std::size_t launched_ = 0;
  std::list<offload::Slab> slabs_;
  /// This is the one of them that grow() took.
  offload::Slab* cache_ = nullptr;
  /// This is the one that borrow() took.
  offload::Slab* loan_ = nullptr;
  /// These are the ticks at which the last step began, and at which its first gradient came.
  std::int64_t step_began_ = 0;
  std::optional<std::int64_t> recalled_at_;
  bool adding_slab_ = false;
  /// The most that paged_bytes() has been since shrink(). A model may come and go in each step.
  std::int64_t most_paged_bytes_ = 0;
  std::int64_t lookahead_bytes_ = 0;
  Forecast forecast_;
  int last_recorded_ = -1;
  std::int64_t tick_ = 0;
  /// The masters of the trained weights that an operator is writing to, since it may be writing to their home.
  std::map<const Parameter*, at::Tensor> masters_before_write_;
  std::atomic<std::int64_t> uses_ = 0;
  /// The span lasts from the first operator on one bucket to the first on the next.
  offload::Timeline::Span computing_;
};

/// Written `weights` of type `dtype` in fp32, where those that the write left alone keep their masters' low bits.
[[nodiscard]] at::Tensor with_masters(const at::Tensor& weights, const at::Tensor& masters, at::ScalarType dtype);

} // namespace dt::runtime
