#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <mutex>

#include "runtime/bucket.h"
#include "runtime/rank.h"
#include "runtime/stager.h"

namespace dt::runtime {

/// Carries buckets from their homes, which may be spread over the ranks: weights to the device, values to the host.
class Courier {
 public:
  Courier(const Rank& rank, std::int64_t bucket_size) : rank_(rank), stager_(rank, bucket_size) {}

  [[nodiscard]] Stager& stager() { return stager_; }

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
  offload::Fence deliver(Bucket& bucket, const at::Tensor& whole, offload::Fences guards);
  offload::Fence send_weights(Bucket& bucket, const at::Tensor& whole, offload::Fences guards);
  [[nodiscard]] at::Tensor gather_values(const Bucket& bucket) const;

  Rank rank_;
  std::mutex mutex_;
  std::map<int, Bucket*> buckets_;
  Stager stager_;
  // The upload stream alone uses these: where a bucket in fp8 arrives from the host, and scratch to round masters.
  at::Tensor landing_;
  at::Tensor rounding_;

  // The sequencer's thread alone uses these, for gathers in fp8 and those that only other ranks asked for.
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
