#include "partition/weight_fetcher.h"

#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

namespace dt::partition {
namespace {

// A key names a bucket, and what is wanted of it.
std::int64_t weights_key(const Bucket& bucket) {
  return std::int64_t{kMostFields + 1} * bucket.id;
}
std::int64_t values_key(const Bucket& bucket, int field) {
  return weights_key(bucket) + 1 + field;
}

/// An encoded bucket that is whole on the device already is decoded from where it lies.
bool needs_landing(const Bucket& bucket) {
  return bucket.format.is_encoded() && (bucket.is_sharded() || bucket.home->tier() != offload::Tier::Device);
}

} // namespace

void WeightFetcher::add(Bucket& bucket) {
  const std::scoped_lock lock(mutex_);
  buckets_.emplace(bucket.id, &bucket);
}

void WeightFetcher::remove(const Bucket& bucket) {
  disk_prefetcher_.forget(bucket);
  const std::scoped_lock lock(mutex_);
  buckets_.erase(bucket.id);
  forget_values();
}

std::vector<const Bucket*> WeightFetcher::staged_buckets(bool at_rest) {
  std::vector<const Bucket*> staged;
  for (const auto& [id, bucket] : buckets_) {
    // A sharded bucket is the sequencer's, so it changes only when the ranks are at rest.
    if (rank_.memory.is_short_of_pins() && bucket->home->tier() == offload::Tier::Host &&
        (at_rest || !bucket->is_sharded())) {
      bucket->is_pageable = true;
    }
    if (bucket->is_staged()) {
      staged.push_back(bucket);
    }
  }
  return staged;
}

void WeightFetcher::reserve() {
  std::int64_t largest_gather = 0;
  std::int64_t largest_landing = 0;
  for (const auto& [id, bucket] : buckets_) {
    const bool needs_spare = bucket->is_sharded() && !bucket->home->place_for_peers().defined();
    largest_gather = std::max(largest_gather, needs_spare ? bucket->format.bytes() : 0);
    largest_landing = std::max(largest_landing, needs_landing(*bucket) ? bucket->format.bytes() : 0);
  }
  const auto take = [&](std::int64_t bytes) {
    return bytes > 0 ? rank_.memory.on_device(offload::Purpose::TransferBuffers, bytes, at::kByte) : at::Tensor();
  };
  const bool was_short = rank_.memory.is_short_of_pins();
  disk_prefetcher_.reserve(staged_buckets(/*at_rest=*/true));
  if (rank_.memory.is_short_of_pins() != was_short) { // Pinning the ring has unpinned the homes.
    disk_prefetcher_.reserve(staged_buckets(/*at_rest=*/true));
  }
  landings_ = {};
  for (Landing& landing : landings_) {
    landing.bytes = take(largest_landing);
  }
  at::Tensor spare = take(largest_gather);
  rank_.sequencer.together("sizing its buffers", [&] { std::swap(spare_, spare); });
}

Sequencer::Ticket WeightFetcher::fetch(Bucket& bucket, const at::Tensor& whole, const offload::Fences& guards,
                                       offload::Fence& ready) {
  if (!bucket.is_sharded()) {
    ready = deliver(bucket, whole, guards);
    return nullptr;
  }
  return rank_.sequencer.ask(weights_key(bucket), [&, asked_at = rank_.device.clock().now()] {
    rank_.device.clock().reach(asked_at);
    ready = deliver(bucket, whole, guards);
  });
}

offload::Fence WeightFetcher::deliver(Bucket& bucket, const at::Tensor& whole, const offload::Fences& guards) {
  if (!bucket.format.is_encoded()) {
    return send_weights(bucket, whole, guards);
  }
  if (!needs_landing(bucket)) {
    return start_decoding(bucket, bucket.home->memory(), whole, guards);
  }
  Landing& landing = landings_.at(landings_used_++ % landings_.size());
  const at::Tensor bytes = landing.bytes.narrow(0, 0, bucket.format.numel());
  landing.free.hold(rank_.device.upload());
  send_weights(bucket, bytes, {}).hold(rank_.device.conversion());
  landing.free = start_decoding(bucket, bytes, whole, guards);
  return landing.free;
}

offload::Fence WeightFetcher::start_decoding(const Bucket& bucket, const at::Tensor& bytes, const at::Tensor& whole,
                                             const offload::Fences& guards) const {
  const c10::Stream& stream = rank_.device.conversion();
  for (const offload::Fence& guard : guards) {
    guard.hold(stream);
  }
  const c10::StreamGuard on_stream(stream);
  const auto span = rank_.timeline.span(offload::Lane::Conversion, bucket.name, stream);
  bucket.format.decode(bytes, whole);
  return offload::Fence(stream);
}

offload::Fence WeightFetcher::send_weights(Bucket& bucket, const at::Tensor& whole, offload::Fences guards) {
  const offload::Lane lane = bucket.home->lane();
  const c10::Stream& stream = lane == offload::Lane::Upload ? rank_.device.upload() : rank_.device.conversion();
  const Gate::Change change = bucket.gate.pass();
  rank_.device.clock().reach(change.done_at);
  guards.push_back(change.done);
  for (const offload::Fence& guard : guards) {
    guard.hold(stream);
  }
  c10::StreamGuard on_stream(stream);
  auto span = rank_.timeline.span(lane, bucket.name, stream);
  const at::Tensor own = whole.narrow(0, bucket.shard.begin, bucket.shard.size());
  if (bucket.is_staged()) {
    disk_prefetcher_.upload(bucket, own);
  } else {
    bucket.home->fetch(own, bucket.gate.version());
  }
  span.reset();
  offload::Fence filled(stream);
  if (!bucket.is_sharded()) {
    return filled;
  }
  const c10::Stream& collective = rank_.device.collective();
  filled.hold(collective);
  on_stream.reset_stream(collective);
  span = rank_.timeline.span(offload::Lane::Collective, "gather " + bucket.name, collective);
  bucket.home->all_gather(rank_.communicator, whole);
  return offload::Fence(collective);
}

at::Tensor WeightFetcher::values(Bucket& bucket, std::size_t parameter, int field) {
  const Range range = bucket.format.range_of(parameter);
  if (!bucket.is_sharded()) {
    return bucket.format.decoded(parameter, bucket.read(range, field));
  }
  Gathered& gathered = gathered_[field];
  if (gathered.bucket != bucket.id || gathered.version != bucket.gate.version()) {
    gathered = {};
    rank_.sequencer.wait(rank_.sequencer.ask(values_key(bucket, field), [&] {
      gathered = {bucket.id, bucket.gate.version(), gather_values(bucket, field)};
    }));
  }
  const std::int64_t block = bucket.format.numel() / gathered.values.numel();
  at::Tensor result =
      gathered.values.slice(0, range.begin / block, offload::round_up(range.end, block) / block).clone();
  if (parameter + 1 == bucket.parameters.size()) {
    gathered = {};
  }
  return bucket.format.decoded(parameter, result);
}

at::Tensor WeightFetcher::gather_values(const Bucket& bucket, int field) const {
  const at::Tensor own = bucket.read(bucket.shard, field);
  at::Tensor whole = at::empty({own.numel() * rank_.world.size()}, own.scalar_type());
  whole.narrow(0, own.numel() * rank_.world.rank(), own.numel()).copy_(own);
  rank_.world.all_gather({static_cast<std::byte*>(whole.data_ptr()), whole.nbytes()});
  return whole;
}

void WeightFetcher::serve(std::int64_t key) {
  std::unique_lock lock(mutex_);
  Bucket& bucket = *buckets_.at(static_cast<int>(key / (kMostFields + 1)));
  lock.unlock();
  if (key != weights_key(bucket)) {
    static_cast<void>(gather_values(bucket, static_cast<int>(key - values_key(bucket, 0))));
  } else if (const at::Tensor place = bucket.home->place_for_peers(); place.defined()) {
    send_weights(bucket, place, {});
  } else {
    const at::Tensor whole = offload::view_as(spare_, bucket.format.numel(), bucket.format.dtype());
    spare_free_ = send_weights(bucket, whole, {spare_free_});
  }
}

} // namespace dt::partition
