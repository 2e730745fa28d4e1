#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <map>
#include <mutex>

#include "partition/bucket.h"
#include "partition/disk_prefetcher.h"
#include "partition/rank_context.h"

namespace dt::partition {

/// Brings buckets from their homes, and all-gathers those that are sharded: as weights to the device, or as values to
/// the host.
class WeightFetcher {
 public:
  WeightFetcher(const RankContext& rank, std::int64_t bucket_size) : rank_(rank), disk_prefetcher_(rank, bucket_size) {}

  [[nodiscard]] DiskPrefetcher& disk_prefetcher() { return disk_prefetcher_; }

  void add(Bucket& bucket);
  /// The device must be idle.
  void remove(const Bucket& bucket);
  /// Joint. Sizes the buffers through which the buckets travel. The device must be idle.
  void reserve();
  /// Does the part of that which buckets of this rank alone need. It only ever grows the buffers.
  void reserve_alone() { disk_prefetcher_.grow(staged_buckets(/*at_rest=*/false)); }

  /// Starts to fill `whole`, the bucket as operators see it, once `guards` have passed. When the ticket is done,
  /// `ready` marks the end. All three must live until then.
  [[nodiscard]] Sequencer::Ticket fetch(Bucket& bucket, const at::Tensor& whole, const offload::Fences& guards,
                                        offload::Fence& ready);

  /// One of a parameter's fields, as a flat copy on the CPU. One rank may call it alone.
  [[nodiscard]] at::Tensor values(Bucket& bucket, std::size_t parameter, int field = kValuesField);
  /// Call it when a field may have changed.
  void forget_values() { gathered_.clear(); }

  /// Takes part in another rank's fetch() or values().
  void serve(std::int64_t key);

 private:
  /// Where an encoded bucket arrives, over the link or from the other ranks.
  struct Landing {
    at::Tensor bytes;
    /// After this point the last bucket that arrived here has been decoded.
    offload::Fence free;
  };

  [[nodiscard]] std::vector<const Bucket*> staged_buckets(bool at_rest);
  offload::Fence deliver(Bucket& bucket, const at::Tensor& whole, const offload::Fences& guards);
  /// Decodes a bucket from its `bytes` on the device.
  [[nodiscard]] offload::Fence start_decoding(const Bucket& bucket, const at::Tensor& bytes, const at::Tensor& whole,
                                              const offload::Fences& guards) const;
  offload::Fence send_weights(Bucket& bucket, const at::Tensor& whole, offload::Fences guards);
  [[nodiscard]] at::Tensor gather_values(const Bucket& bucket, int field) const;

  RankContext rank_;
  std::mutex mutex_;
  std::map<int, Bucket*> buckets_;
  DiskPrefetcher disk_prefetcher_;
  /// One is filled while the other is decoded. Frozen buckets are all sharded or all whole, so one thread uses them.
  std::array<Landing, 2> landings_;
  std::size_t landings_used_ = 0;

  // The sequencer's thread alone uses these, for gathers that only other ranks asked for.
  at::Tensor spare_;
  offload::Fence spare_free_;

  /// A model is read in order, so one gather serves all of a bucket's parameters.
  struct Gathered {
    int bucket = -1;
    std::int64_t version = 0;
    at::Tensor values;
  };
  /// The last gather of each field is kept.
  std::map<int, Gathered> gathered_;
};

} // namespace dt::partition
