#include "runtime/paging/weight_fetcher.h"

#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "runtime/paging/packing.h"

namespace dt::runtime {
namespace {

/// Masters are rounded this many at a time: enough to outlast the launches of the operators.
constexpr std::int64_t kRoundedAtOnce = std::int64_t{1} << 22;

// A key names a bucket, and what is wanted of it.
std::int64_t weights_key(const Bucket& bucket) {
  return std::int64_t{2} * bucket.id;
}
std::int64_t values_key(const Bucket& bucket) {
  return weights_key(bucket) + 1;
}

/// A bucket in fp8 that is whole on the device already is widened from where it lies.
bool needs_landing(const Bucket& bucket) {
  return bucket.has_fp8() && (bucket.sliced() || !bucket.device.defined());
}

} // namespace

void WeightFetcher::add(Bucket& bucket) {
  const std::scoped_lock lock(mutex_);
  buckets_.emplace(bucket.id, &bucket);
}

void WeightFetcher::remove(const Bucket& bucket) {
  disk_prefetcher_.reserve({});
  const std::scoped_lock lock(mutex_);
  buckets_.erase(bucket.id);
  gathered_ = {};
}

void WeightFetcher::reserve() {
  std::int64_t largest_gather = 0;
  std::int64_t largest_landing = 0;
  std::int64_t largest_unrounded = 0;
  std::vector<const Bucket*> on_disk;
  for (const auto& [id, bucket] : buckets_) {
    largest_gather = std::max(largest_gather, bucket->sliced() && !bucket->in_place ? bucket->bytes() : 0);
    largest_landing = std::max(largest_landing, needs_landing(*bucket) ? bucket->bytes() : 0);
    largest_unrounded = std::max(largest_unrounded, bucket->unrounded.defined() ? bucket->share.size() : 0);
    if (bucket->backing) {
      on_disk.push_back(bucket);
    }
  }
  const auto take = [&](std::int64_t bytes) {
    return bytes > 0 ? rank_.memory.on_device("transfer buffers", bytes, at::kByte) : at::Tensor();
  };
  disk_prefetcher_.reserve(on_disk);
  landings_ = {};
  for (Landing& landing : landings_) {
    landing.bytes = take(largest_landing);
  }
  rounding_ = take(std::min(largest_unrounded, kRoundedAtOnce) * std::int64_t{sizeof(float)});
  at::Tensor spare = take(largest_gather);
  rank_.sequencer.together("sizing its buffers", [&] { std::swap(spare_, spare); });
}

partition::Sequencer::Ticket WeightFetcher::fetch(Bucket& bucket, const at::Tensor& whole,
                                                  const offload::Fences& guards, offload::Fence& ready) {
  if (!bucket.sliced()) {
    ready = deliver(bucket, whole, guards);
    return nullptr;
  }
  return rank_.sequencer.ask(weights_key(bucket), [&, asked_at = rank_.device.clock().now()] {
    rank_.device.clock().reach(asked_at);
    ready = deliver(bucket, whole, guards);
  });
}

offload::Fence WeightFetcher::deliver(Bucket& bucket, const at::Tensor& whole, const offload::Fences& guards) {
  if (!bucket.has_fp8()) {
    return send_weights(bucket, whole, guards);
  }
  if (!needs_landing(bucket)) {
    return start_widening(bucket, bucket.device, whole, guards);
  }
  Landing& landing = landings_.at(landings_used_++ % landings_.size());
  const at::Tensor bytes = landing.bytes.narrow(0, 0, bucket.numel);
  landing.free.hold(rank_.device.upload());
  send_weights(bucket, bytes, {}).hold(rank_.device.conversion());
  landing.free = start_widening(bucket, bytes, whole, guards);
  return landing.free;
}

offload::Fence WeightFetcher::start_widening(const Bucket& bucket, const at::Tensor& bytes, const at::Tensor& whole,
                                             const offload::Fences& guards) const {
  const c10::Stream& stream = rank_.device.conversion();
  for (const offload::Fence& guard : guards) {
    guard.hold(stream);
  }
  const c10::StreamGuard on_stream(stream);
  const auto span = rank_.timeline.span(offload::Lane::Conversion, bucket.name, stream);
  widen(bucket, bytes, whole);
  return offload::Fence(stream);
}

void WeightFetcher::copy_share(Bucket& bucket, const at::Tensor& own) {
  if (bucket.host.defined() && bucket.device.defined() && bucket.device_version != bucket.gate.version()) {
    bucket.device.copy_(bucket.host, /*non_blocking=*/true);
    bucket.device_version = bucket.gate.version();
  }
  const at::Tensor& source = bucket.device.defined() ? bucket.device : bucket.host;
  if (bucket.backing) {
    disk_prefetcher_.upload(bucket, own);
  } else if (own.data_ptr() != source.data_ptr()) {
    own.copy_(source, /*non_blocking=*/true);
  }
}

void WeightFetcher::round_share(const Bucket& bucket, const at::Tensor& own) const {
  for (std::int64_t first = 0; first < own.numel(); first += kRoundedAtOnce) {
    const at::Tensor masters = bucket.unrounded.slice(0, first, first + kRoundedAtOnce);
    round_masters(own.narrow(0, first, masters.numel()), masters,
                  offload::view_as(rounding_, masters.numel(), at::kFloat));
  }
}

offload::Fence WeightFetcher::send_weights(Bucket& bucket, const at::Tensor& whole, offload::Fences guards) {
  const bool rounds = bucket.unrounded.defined();
  const c10::Stream& stream = rounds ? rank_.device.conversion() : rank_.device.upload();
  const Gate::Change change = bucket.gate.pass();
  rank_.device.clock().reach(change.done_at);
  guards.push_back(change.done);
  for (const offload::Fence& guard : guards) {
    guard.hold(stream);
  }
  c10::StreamGuard on_stream(stream);
  auto span = rank_.timeline.span(rounds ? offload::Lane::Conversion : offload::Lane::Upload, bucket.name, stream);
  const at::Tensor own = whole.narrow(0, bucket.share.begin, bucket.share.size());
  if (rounds) {
    round_share(bucket, own);
  } else {
    copy_share(bucket, own);
  }
  span.reset();
  offload::Fence filled(stream);
  if (!bucket.sliced()) {
    return filled;
  }
  const c10::Stream& collective = rank_.device.collective();
  filled.hold(collective);
  on_stream.reset_stream(collective);
  span = rank_.timeline.span(offload::Lane::Collective, "gather " + bucket.name, collective);
  if (bucket.in_place) {
    rank_.world.barrier();
  } else {
    rank_.communicator.all_gather(whole);
  }
  return offload::Fence(collective);
}

at::Tensor WeightFetcher::values(Bucket& bucket, std::size_t parameter) {
  const Parameter& wanted = bucket.parameters.at(parameter);
  const Range range = wanted.range;
  if (!bucket.sliced()) {
    return unpacked(bucket, wanted, bucket.read(range));
  }
  if (gathered_.bucket != bucket.id || gathered_.version != bucket.gate.version()) {
    gathered_ = {};
    rank_.sequencer.wait(rank_.sequencer.ask(
        values_key(bucket), [&] { gathered_ = {bucket.id, bucket.gate.version(), gather_values(bucket)}; }));
  }
  at::Tensor result = gathered_.values.narrow(0, range.begin, range.size()).clone();
  if (parameter + 1 == bucket.parameters.size()) {
    gathered_ = {};
  }
  return unpacked(bucket, wanted, result);
}

at::Tensor WeightFetcher::gather_values(const Bucket& bucket) const {
  at::Tensor whole = at::empty({bucket.numel}, bucket.value_type());
  whole.narrow(0, bucket.share.begin, bucket.share.size()).copy_(bucket.read(bucket.share));
  rank_.world.all_gather({static_cast<std::byte*>(whole.data_ptr()), whole.nbytes()});
  return whole;
}

void WeightFetcher::serve(std::int64_t key) {
  std::unique_lock lock(mutex_);
  Bucket& bucket = *buckets_.at(static_cast<int>(key / 2));
  lock.unlock();
  if (key == values_key(bucket)) {
    static_cast<void>(gather_values(bucket));
  } else if (bucket.in_place) {
    send_weights(bucket, bucket.permanent, {});
  } else {
    spare_free_ = send_weights(bucket, offload::view_as(spare_, bucket.numel, bucket.dtype), {spare_free_});
  }
}

} // namespace dt::runtime
