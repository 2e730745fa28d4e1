#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <map>
#include <mutex>

#include "runtime/bucket.h"
#include "runtime/paging/disk_prefetcher.h"
#include "runtime/rank_context.h"

namespace dt::runtime {

/// Carries buckets from their homes, which may be spread over the ranks: weights to the device, values to the host.
class WeightFetcher {
 public:
  WeightFetcher(const RankContext& rank, std::int64_t bucket_size) : rank_(rank), disk_prefetcher_(rank, bucket_size) {}

  [[nodiscard]] DiskPrefetcher& disk_prefetcher() { return disk_prefetcher_; }

  void add(Bucket& bucket);
  /// The device must be idle, and reserve() comes next.
  void remove(const Bucket& bucket);
  /// Joint. Sizes the buffers through which the buckets travel. The device must be idle.
  void reserve();

  /// Starts to fill `whole`, the bucket as operators see it, once `guards` have passed. When the ticket is done,
  /// `ready` marks the end. All three must live until then.
  [[nodiscard]] partition::Sequencer::Ticket fetch(Bucket& bucket, const at::Tensor& whole,
                                                   const offload::Fences& guards, offload::Fence& ready);

  /// A parameter's values on the CPU, flat. One rank may call it alone.
  [[nodiscard]] at::Tensor values(Bucket& bucket, std::size_t parameter);

  /// Takes part in another rank's fetch() or values().
  void serve(std::int64_t key);

 private:
  /// Where a bucket in fp8 arrives, over the link or from the other ranks.
  struct Landing {
    at::Tensor bytes;
    /// Its last bucket has been widened.
    offload::Fence free;
  };

  offload::Fence deliver(Bucket& bucket, const at::Tensor& whole, const offload::Fences& guards);
  /// Fills a bucket that is in fp8 from its `bytes` on the device.
  [[nodiscard]] offload::Fence start_widening(const Bucket& bucket, const at::Tensor& bytes, const at::Tensor& whole,
                                              const offload::Fences& guards) const;
  offload::Fence send_weights(Bucket& bucket, const at::Tensor& whole, offload::Fences guards);
  /// These two fill `own` with this rank's share, on the current stream.
  void copy_share(Bucket& bucket, const at::Tensor& own);
  void round_share(const Bucket& bucket, const at::Tensor& own) const;
  [[nodiscard]] at::Tensor gather_values(const Bucket& bucket) const;

  RankContext rank_;
  std::mutex mutex_;
  std::map<int, Bucket*> buckets_;
  DiskPrefetcher disk_prefetcher_;
  /// One is filled while the other is widened. Frozen buckets are all sliced or all whole, so one thread uses them.
  std::array<Landing, 2> landings_;
  std::size_t landings_used_ = 0;
  /// Scratch to round masters, which the conversion stream alone uses.
  at::Tensor rounding_;

  // The sequencer's thread alone uses these, for gathers that only other ranks asked for.
  at::Tensor spare_;
  offload::Fence spare_free_;

  /// A model is read in order, so one gather serves all of a bucket's parameters.
  struct Gathered {
    int bucket = -1;
    std::int64_t version = 0;
    at::Tensor values;
  } gathered_;
};

} // namespace dt::runtime
