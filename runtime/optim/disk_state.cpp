#include "runtime/optim/disk_state.h"

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <system_error>
#include <tuple>
#include <utility>
#include <vector>

#include "dt/errors.h"
#include "offload/scratch_file.h"
#include "runtime/optim/state_store.h"

namespace dt::runtime {
namespace {

using Extents = std::vector<offload::ScratchFile::Extent>;
using Job = offload::HostWorker::Job;

/// Windows are cut at multiples of this many elements, so that even an array of scales is cut between disk blocks.
constexpr std::int64_t kWindowStep = partition::kAlignment * offload::kDiskBlock / 4;
/// A window has this many times fewer elements than a usual bucket has bytes.
constexpr std::int64_t kWindowDivisor = 8;
constexpr std::uint32_t kAllArrays = ~std::uint32_t{0};

/// One array of a bucket's shard.
struct Column {
  StateArray array;
  /// An array without memory lies in the file, at `offset`.
  at::Tensor memory;
  std::int64_t offset = 0;

  [[nodiscard]] std::int64_t bytes(std::int64_t elements) const {
    return elements / array.block * static_cast<std::int64_t>(c10::elementSize(array.dtype));
  }
  [[nodiscard]] std::int64_t room(std::int64_t elements) const { return offload::block_ceiling(bytes(elements)); }
};

struct StoredShard {
  std::string name;
  Range shard;
  std::vector<Column> columns;
  /// The last of the columns is the weights.
  bool has_weights = false;
  /// The file is up to date once the writer has finished this.
  std::atomic<Job> last_write = 0;

  [[nodiscard]] std::size_t state_columns() const { return columns.size() - (has_weights ? 1 : 0); }
  /// What a window of that many elements has in the file.
  [[nodiscard]] std::int64_t room(std::int64_t elements) const {
    std::int64_t bytes = 0;
    for (const Column& column : columns) {
      bytes += column.memory.defined() ? 0 : column.room(elements);
    }
    return bytes;
  }
};

struct DiskWindow {
  StateWindow shown;
  /// These are the window's arrays that lie in the file.
  Extents extents;
};

/// Lays the `wanted` arrays that are in the file out in `buffer`, or without one in memory of their own.
DiskWindow window_of(const StoredShard& stored, Range range, std::uint32_t wanted, const at::Tensor& buffer) {
  DiskWindow window{.shown = {.range = range}};
  const std::int64_t skipped = range.begin - stored.shard.begin;
  std::int64_t used = 0;
  for (std::size_t index = 0; index < stored.columns.size(); ++index) {
    const Column& column = stored.columns[index];
    const std::int64_t count = range.size() / column.array.block;
    at::Tensor values;
    if (column.memory.defined()) {
      values = column.memory.narrow(0, skipped / column.array.block, count);
    } else if ((wanted >> index & 1) != 0) {
      values = buffer.defined() ? offload::view_as(buffer.slice(0, used), count, column.array.dtype)
                                : at::empty({count}, column.array.dtype);
      used += column.room(range.size());
      window.extents.push_back({column.offset + column.bytes(skipped), values});
    }
    window.shown.arrays.push_back(values);
  }
  return window;
}

} // namespace

class DiskState::Pipeline : public std::enable_shared_from_this<Pipeline> {
 public:
  Pipeline(const RankContext& rank, const partition::Placement& placement)
      : rank_(rank),
        placement_(placement),
        window_(std::max<std::int64_t>(placement.bucket_size / kWindowDivisor / kWindowStep, 1) * kWindowStep),
        writer_(rank.device.clock()),
        reader_(rank.device.clock()) {}

  [[nodiscard]] const RankContext& rank() const { return rank_; }

  std::unique_ptr<StateStore> make_store(const Bucket& bucket, const std::vector<StateArray>& arrays) {
    StoredShard& stored = stored_[bucket.id];
    stored.name = bucket.name;
    stored.shard = bucket.shard;
    for (const StateArray& array : arrays) {
      stored.columns.push_back({array});
    }
    stored.has_weights = placement_.trained.tier == offload::Tier::Disk;
    return std::make_unique<Store>(*this, stored);
  }

  void take_room(std::deque<Bucket>& buckets) {
    keep_some_in_memory();
    offload::ScratchFile::Options options{.folder = placement_.nvme_path, .usual_bytes = placement_.bucket_size};
    std::int64_t end = 0;
    std::int64_t largest_window = 0;
    for (auto& [id, stored] : stored_) {
      for (std::size_t index = 0; index < stored.columns.size(); ++index) {
        if (Column& column = stored.columns[index]; !column.memory.defined()) {
          const std::int64_t room = column.room(stored.shard.size());
          column.offset = std::exchange(end, end + room);
          options.holdings[index < stored.state_columns() ? Purpose::OptimizerState : Purpose::TrainedWeights] += room;
        }
      }
      largest_window = std::max(largest_window, stored.room(std::min(window_, stored.shard.size())));
    }
    if (end == 0) {
      return;
    }
    for (Slot& slot : slots_) {
      slot.buffer = rank_.memory.on_host(Purpose::DiskBuffers, largest_window, at::kByte, offload::Pinned::No);
    }
    try {
      file_.emplace(rank_.memory, options);
    } catch (const std::system_error& error) {
      throw InputError(fmt::format("cannot make a file in {}: {}. Pass an --nvme_path that can be written to.",
                                   placement_.nvme_path, error.code().message()));
    }
    for (Bucket& bucket : buckets) {
      if (const auto found = stored_.find(bucket.id); found != stored_.end() && found->second.has_weights) {
        bucket.home = std::make_shared<ScratchHome>(shared_from_this(), found->second);
      }
    }
  }

 private:
  class Store final : public StateStore {
   public:
    Store(Pipeline& pipeline, StoredShard& stored) : pipeline_(pipeline), shard_(stored) {}

    void expect_visit(std::uint32_t wanted) override { pipeline_.expect_visit(shard_, wanted); }
    void visit(Range range, Use use, const Visitor& visitor, std::uint32_t wanted) override {
      if (use == Use::Update || use == Use::Measure) {
        pipeline_.pass_through(shard_, use == Use::Update, visitor);
      } else {
        pipeline_.look(shard_, range, use == Use::Change, wanted, visitor);
      }
    }

   private:
    Pipeline& pipeline_;
    StoredShard& shard_;
  };

  /// The home of trained weights that are a column of the file.
  class ScratchHome final : public offload::Home {
   public:
    ScratchHome(std::shared_ptr<Pipeline> pipeline, const StoredShard& stored)
        : pipeline_(std::move(pipeline)), shard_(stored) {}

    void read(Range range, const at::Tensor& into) const override {
      const Column& column = shard_.columns.back();
      pipeline_->writer_.finish(shard_.last_write);
      pipeline_->file_->read(Extents{{column.offset + column.bytes(range.begin), into}});
    }

   private:
    std::shared_ptr<Pipeline> pipeline_;
    const StoredShard& shard_;
  };

  /// Where one window is read, updated and written.
  struct Slot {
    at::Tensor buffer;
    DiskWindow window;
    Job read = 0;
    Job written = 0;
  };

  void keep_some_in_memory() {
    std::vector<std::int64_t> sizes;
    for (const auto& [id, stored] : stored_) {
      const std::int64_t elements = stored.shard.size();
      sizes.push_back(stored.room(elements) - (stored.has_weights ? stored.columns.back().room(elements) : 0));
    }
    // The allowance is for all of an engine's optimizers.
    const std::int64_t held = rank_.memory.ledger().holdings(offload::Tier::Host)[Purpose::OptimizerState];
    const std::vector<bool> keep =
        partition::keep_evenly(sizes, (placement_.state_host_memory / rank_.world.local_size()) - held);
    auto kept = keep.begin();
    for (auto& [id, stored] : stored_) {
      for (Column& column : std::span(stored.columns).first(*kept++ ? stored.state_columns() : 0)) {
        column.memory = rank_.memory.on_host(Purpose::OptimizerState, stored.shard.size() / column.array.block,
                                             column.array.dtype, offload::Pinned::No);
      }
    }
  }

  [[nodiscard]] std::vector<Range> cut(Range range) const {
    std::vector<Range> windows;
    for (std::int64_t begin = range.begin; begin < range.end; begin += window_) {
      windows.push_back({begin, std::min(begin + window_, range.end)});
    }
    return windows;
  }

  /// Outside the pipeline, on the calling thread: it serves loading, saving and checkpoints.
  void look(const StoredShard& stored, Range range, bool changes, std::uint32_t wanted,
            const StateStore::Visitor& visitor) {
    constexpr std::int64_t kBlock = partition::kAlignment;
    writer_.finish(stored.last_write);
    for (const Range part : cut({range.begin / kBlock * kBlock, (range.end + kBlock - 1) / kBlock * kBlock})) {
      const DiskWindow window = window_of(stored, part, wanted, {});
      if (!window.extents.empty()) {
        file_->read(window.extents);
      }
      visitor(window.shown);
      if (changes && !window.extents.empty()) {
        file_->write(window.extents);
      }
    }
  }

  void expect_visit(const StoredShard& stored, std::uint32_t wanted) {
    if (stored.room(window_) == 0) {
      return;
    }
    const std::scoped_lock lock(mutex_);
    for (const Range range : cut(stored.shard)) {
      expected_.emplace_back(&stored, range, wanted);
    }
    read_ahead();
  }

  // A read waits only for writes that are already posted, so a failed update leaves no thread waiting.
  void read_ahead() {
    for (; !expected_.empty() && reads_ < updates_ + slots_.size(); expected_.pop_front()) {
      const auto [stored, range, wanted] = expected_.front();
      Slot& slot = slots_.at(reads_++ % slots_.size());
      slot.window = window_of(*stored, range, wanted, slot.buffer);
      slot.read = reader_.post([this, name = stored->name, extents = slot.window.extents,
                                written = std::max(slot.written, stored->last_write.load())] {
        writer_.finish(written);
        const auto span = rank_.timeline.span(offload::Lane::DiskRead, "state " + name);
        if (!extents.empty()) {
          file_->read(extents);
        }
      });
    }
  }

  void pass_through(StoredShard& stored, bool changes, const StateStore::Visitor& visitor) {
    if (stored.room(window_) == 0) {
      visitor(window_of(stored, stored.shard, kAllArrays, {}).shown);
      return;
    }
    for (const Range range : cut(stored.shard)) {
      std::unique_lock lock(mutex_);
      Slot& slot = slots_.at(updates_ % slots_.size());
      TORCH_INTERNAL_ASSERT(updates_ < reads_ && slot.window.shown.range == range, "a visit was not announced");
      lock.unlock();
      reader_.finish(slot.read);
      visitor(slot.window.shown);

      lock.lock();
      if (changes) {
        slot.written = writer_.post([this, name = stored.name, extents = slot.window.extents] {
          const auto span = rank_.timeline.span(offload::Lane::DiskWrite, "state " + name);
          file_->write(extents);
        });
        stored.last_write = slot.written;
      }
      ++updates_;
      read_ahead();
    }
  }

  RankContext rank_;
  partition::Placement placement_;
  /// A window has at most this many elements.
  std::int64_t window_;
  /// The shards are keyed by their buckets' ids.
  std::map<int, StoredShard> stored_;
  std::optional<offload::ScratchFile> file_;

  std::mutex mutex_;
  /// One slot each is read, updated and written, and the fourth keeps any from waiting for another's slower turn.
  std::array<Slot, 4> slots_;
  std::deque<std::tuple<const StoredShard*, Range, std::uint32_t>> expected_;
  std::size_t reads_ = 0;
  std::size_t updates_ = 0;

  // Once a write has failed, everything that would read the file throws. The reader waits for the writer, so ends
  // first.
  offload::HostWorker writer_;
  offload::HostWorker reader_;
};

DiskState::DiskState(const RankContext& rank, const partition::Placement& placement)
    : pipeline_(std::make_shared<Pipeline>(rank, placement)) {}

std::unique_ptr<StateTier> DiskState::tier(const StateOptions& options) const {
  return stored_tier(
      pipeline_->rank(), options,
      [pipeline = pipeline_](const Bucket& bucket, const std::vector<StateArray>& arrays) {
        return pipeline->make_store(bucket, arrays);
      },
      /*reads_ahead=*/true);
}

void DiskState::take_room(std::deque<Bucket>& buckets) const {
  pipeline_->take_room(buckets);
}

} // namespace dt::runtime
