#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <future>
#include <map>
#include <mutex>
#include <optional>
#include <span>

#include "offload/slab.h"
#include "partition/bucket.h"
#include "partition/rank_context.h"

namespace dt::partition {

/// Reads buckets whose home is on a disk, or in pageable memory, into a small ring of pinned memory, ahead of their
/// upload. Thread-safe.
class DiskPrefetcher {
 public:
  struct Wish {
    const Bucket* bucket = nullptr;
    /// Its upload has been asked for, and may have happened: it keeps its place, but is not read again.
    bool on_its_way = false;
  };

  DiskPrefetcher(const RankContext& rank, std::int64_t bucket_size) : rank_(rank), bucket_size_(bucket_size) {}

  /// Forgets all that was read, and sizes the ring for these buckets. The device must be idle.
  void reserve(std::span<const Bucket* const> buckets);
  /// Does the same at any time, but only if the ring is too small.
  void grow(std::span<const Bucket* const> buckets);
  /// Ends all reading of a bucket.
  void forget(const Bucket& bucket);
  /// Returns the ring's bytes, which are 0 where no bucket is staged.
  [[nodiscard]] std::int64_t capacity() const { return ring_ ? ring_->size() : 0; }

  /// Starts to read as many as there is room for, in order. What is not among them gives way.
  void expect(std::span<const Wish> wishes);
  /// Whether upload() would not have to wait.
  [[nodiscard]] bool is_ready(const Bucket& bucket);
  /// Waits until the bucket's shard has been read, and starts its copy to `target` on the current stream.
  void upload(const Bucket& bucket, const at::Tensor& target);

 private:
  struct Staged {
    std::int64_t offset = 0;
    at::Tensor values;
    /// The bucket's gate had this version when the read began.
    std::int64_t version = 0;
    /// This gives the time at which the read ended, by the HostClock.
    std::shared_future<double> read;
    /// The bucket has this place among the last wishes, if it was one of them.
    std::optional<std::int64_t> turn;
    bool uploading = false;
  };

  [[nodiscard]] std::int64_t ring_bytes(std::span<const Bucket* const> buckets) const;
  /// Null if the bucket has not been staged since it last changed.
  Staged* find(const Bucket& bucket);
  Staged* stage(const Bucket& bucket, bool urgent);
  void drop(int id, const offload::Fences& last_uses);

  RankContext rank_;
  std::int64_t bucket_size_;
  /// One upload at a time waits for its read, so that an urgent one can have the whole ring.
  std::mutex uploading_;
  std::mutex mutex_;
  std::optional<offload::Slab> ring_;
  std::map<int, Staged> staged_;
  /// It reads in order, so a place may be given away while an unwanted read of it is still to come.
  std::optional<offload::HostWorker> reader_;
};

} // namespace dt::partition
