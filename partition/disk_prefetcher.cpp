#include "partition/disk_prefetcher.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <memory>
#include <utility>

#include "offload/io_pool.h"

namespace dt::partition {
namespace {

/// The ring holds the largest bucket and this many more, so the disk goes on while they wait for their uploads.
constexpr std::int64_t kBucketsAhead = 8;
constexpr std::int64_t kNotWished = std::int64_t{1} << 40;

std::int64_t staged_bytes(const Bucket& bucket) {
  return offload::block_ceiling(bucket.shard_bytes());
}

} // namespace

std::int64_t DiskPrefetcher::ring_bytes(std::span<const Bucket* const> buckets) const {
  std::int64_t largest = 0;
  std::int64_t total = 0;
  for (const Bucket* bucket : buckets) {
    largest = std::max(largest, staged_bytes(*bucket));
    total += staged_bytes(*bucket);
  }
  return std::min(total, largest + (kBucketsAhead * std::min(largest, bucket_size_)));
}

void DiskPrefetcher::grow(std::span<const Bucket* const> buckets) {
  if (ring_bytes(buckets) > capacity()) {
    const std::scoped_lock no_upload(uploading_);
    offload::Fence(rank_.device.upload()).await();
    reserve(buckets);
  }
}

void DiskPrefetcher::forget(const Bucket& bucket) {
  const std::scoped_lock lock(mutex_);
  if (reader_ && bucket.is_staged()) {
    reader_->finish_all();
  }
  if (staged_.contains(bucket.id)) {
    drop(bucket.id, {});
  }
}

void DiskPrefetcher::reserve(std::span<const Bucket* const> buckets) {
  const std::scoped_lock lock(mutex_);
  reader_.reset();
  staged_.clear();
  ring_.reset();
  if (const std::int64_t bytes = ring_bytes(buckets); bytes > 0) {
    ring_.emplace(rank_.memory.on_host(offload::Purpose::DiskBuffers, bytes, at::kByte, offload::Pinned::Yes),
                  offload::Fence());
    reader_.emplace(rank_.device.clock()).post([&device = rank_.device] { device.make_current(); });
  }
}

void DiskPrefetcher::expect(std::span<const Wish> wishes) {
  const std::scoped_lock lock(mutex_);
  for (auto& [id, staged] : staged_) {
    const auto wish = std::ranges::find(wishes, id, [](const Wish& each) { return each.bucket->id; });
    staged.turn = wish == wishes.end() ? std::nullopt : std::optional(wish - wishes.begin());
  }
  for (std::int64_t turn = 0; turn < std::ssize(wishes); ++turn) {
    const auto& [bucket, on_its_way] = wishes[turn];
    if (!on_its_way && find(*bucket) == nullptr) {
      Staged* staged = stage(*bucket, /*urgent=*/false);
      if (staged == nullptr) {
        return;
      }
      staged->turn = turn;
    }
  }
}

bool DiskPrefetcher::is_ready(const Bucket& bucket) {
  std::unique_lock lock(mutex_);
  const Staged* staged = find(bucket);
  if (staged == nullptr) {
    return false;
  }
  const std::shared_future<double> read = staged->read;
  lock.unlock();
  // By a modelled clock the answer must not depend on how the threads ran.
  const bool ended =
      rank_.device.clock().is_modelled || read.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  return ended && read.get() <= rank_.device.clock().now();
}

void DiskPrefetcher::upload(const Bucket& bucket, const at::Tensor& target) {
  const std::scoped_lock alone(uploading_);
  std::unique_lock lock(mutex_);
  Staged* staged = find(bucket);
  staged = staged != nullptr ? staged : stage(bucket, /*urgent=*/true);
  TORCH_INTERNAL_ASSERT(staged != nullptr, "the ring is smaller than a bucket");
  staged->uploading = true;
  lock.unlock();
  staged->read.wait();
  lock.lock();
  staged->uploading = false;

  rank_.device.clock().reach(staged->read.get());
  target.copy_(staged->values, /*non_blocking=*/true);
  drop(bucket.id, {offload::Fence(rank_.device.current())});
}

DiskPrefetcher::Staged* DiskPrefetcher::find(const Bucket& bucket) {
  const auto found = staged_.find(bucket.id);
  if (found == staged_.end()) {
    return nullptr;
  }
  if (found->second.uploading || found->second.version == bucket.gate.version()) {
    return &found->second;
  }
  drop(bucket.id, {});
  return nullptr;
}

DiskPrefetcher::Staged* DiskPrefetcher::stage(const Bucket& bucket, bool urgent) {
  TORCH_CHECK(ring_, "there was no memory to read ", bucket.name, " into, when its model was given to the engine");
  const auto window = ring_->best_window(staged_bytes(bucket), [&](int id) {
    const Staged& tenant = staged_.at(id);
    return tenant.uploading || (tenant.turn && !urgent) ? std::nullopt
                                                        : std::optional(tenant.turn.value_or(kNotWished));
  });
  if (!window) {
    return nullptr;
  }
  for (const int tenant : window->tenants) {
    drop(tenant, {});
  }
  Staged& staged = staged_[bucket.id];
  staged.offset = window->offset;
  staged.values = ring_->bytes(window->offset, bucket.shard_bytes()).view(bucket.format.dtype());
  staged.version = bucket.gate.version();
  auto task = std::make_shared<std::packaged_task<double()>>(
      [this, &bucket, home = bucket.home, values = staged.values,
       uploads = ring_->take(bucket.id, window->offset, staged_bytes(bucket))] {
        for (const offload::Fence& upload : uploads) {
          upload.await();
        }
        const Gate::Change change = bucket.gate.pass();
        change.done.await();
        rank_.device.clock().reach(change.done_at);
        const auto span = rank_.timeline.span(offload::Lane::DiskRead, bucket.name);
        if (home->tier() == offload::Tier::Disk) {
          home->read({0, values.numel()}, values);
        } else {
          rank_.memory.access([&] { std::memcpy(values.data_ptr(), home->memory().data_ptr(), values.nbytes()); });
          rank_.device.clock().spend_staging(bucket.shard_bytes());
        }
        return rank_.device.clock().now();
      });
  staged.read = task->get_future();
  reader_->post([task] { (*task)(); });
  return &staged;
}

void DiskPrefetcher::drop(int id, const offload::Fences& last_uses) {
  ring_->give_back(staged_.at(id).offset, last_uses);
  staged_.erase(id);
}

} // namespace dt::partition
