#include "runtime/courier.h"

#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "runtime/packing.h"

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

} // namespace

void Courier::add(Bucket& bucket) {
  const std::scoped_lock lock(mutex_);
  buckets_.emplace(bucket.id, &bucket);
}

void Courier::remove(const Bucket& bucket) {
  stager_.reserve({});
  const std::scoped_lock lock(mutex_);
  buckets_.erase(bucket.id);
  gathered_ = {};
}

void Courier::reserve() {
  std::int64_t largest_gather = 0;
  std::int64_t largest_landing = 0;
  std::int64_t largest_unrounded = 0;
  std::vector<const Bucket*> on_disk;
  for (const auto& [id, bucket] : buckets_) {
    largest_gather = std::max(largest_gather, bucket->sliced() && !bucket->in_place ? bucket->bytes() : 0);
    largest_landing = std::max(largest_landing, bucket->has_fp8() && !bucket->device.defined() ? bucket->bytes() : 0);
    largest_unrounded = std::max(largest_unrounded, bucket->unrounded.defined() ? bucket->share.size() : 0);
    if (bucket->backing) {
      on_disk.push_back(bucket);
    }
  }
  const auto take = [&](std::int64_t bytes) {
    return bytes > 0 ? rank_.memory.on_device("transfer buffers", bytes, at::kByte) : at::Tensor();
  };
  stager_.reserve(on_disk);
  landing_ = take(largest_landing);
  rounding_ = take(std::min(largest_unrounded, kRoundedAtOnce) * std::int64_t{sizeof(float)});
  at::Tensor spare = take(largest_gather);
  rank_.sequencer.together("sizing its buffers", [&] { std::swap(spare_, spare); });
}

partition::Sequencer::Ticket Courier::fetch(Bucket& bucket, const at::Tensor& whole, const offload::Fences& guards,
                                            offload::Fence& ready) {
  if (!bucket.sliced()) {
    ready = deliver(bucket, whole, guards);
    return nullptr;
  }
  return rank_.sequencer.ask(weights_key(bucket), [&, asked_at = rank_.device.clock().now()] {
    rank_.device.clock().reach(asked_at);
    ready = deliver(bucket, whole, guards);
  });
}

offload::Fence Courier::deliver(Bucket& bucket, const at::Tensor& whole, offload::Fences guards) {
  if (!bucket.has_fp8()) {
    return send_weights(bucket, whole, std::move(guards));
  }
  at::Tensor bytes = bucket.device.defined() ? bucket.device : landing_;
  if (bucket.sliced()) {
    bytes = spare_;
    guards.push_back(spare_free_);
  }
  bytes = bytes.narrow(0, 0, bucket.numel);
  send_weights(bucket, bytes, std::move(guards));

  // On the stream that brought it, which has waited for the guards.
  const c10::Stream& stream = bucket.sliced() ? rank_.device.collective() : rank_.device.upload();
  const c10::StreamGuard on_stream(stream);
  const auto span = rank_.timeline.span(bucket.sliced() ? offload::Lane::Collective : offload::Lane::Upload,
                                        "widen " + bucket.name, stream);
  widen(bucket, bytes, whole);
  offload::Fence widened(stream);
  if (bucket.sliced()) {
    spare_free_ = widened;
  }
  return widened;
}

offload::Fence Courier::send_weights(Bucket& bucket, const at::Tensor& whole, offload::Fences guards) {
  const c10::Stream& upload = rank_.device.upload();
  const Gate::Change change = bucket.gate.pass();
  rank_.device.clock().reach(change.done_at);
  guards.push_back(change.done);
  for (const offload::Fence& guard : guards) {
    guard.hold(upload);
  }
  c10::StreamGuard on_stream(upload);
  auto span = rank_.timeline.span(offload::Lane::Upload, bucket.name, upload);
  if (bucket.host.defined() && bucket.device.defined() && bucket.device_version != bucket.gate.version()) {
    bucket.device.copy_(bucket.host, /*non_blocking=*/true);
    bucket.device_version = bucket.gate.version();
  }
  const at::Tensor& source = bucket.device.defined() ? bucket.device : bucket.host;
  const at::Tensor own = whole.narrow(0, bucket.share.begin, bucket.share.size());
  if (bucket.backing) {
    stager_.upload(bucket, own);
  } else if (bucket.unrounded.defined()) {
    for (std::int64_t first = 0; first < own.numel(); first += kRoundedAtOnce) {
      const at::Tensor masters = bucket.unrounded.slice(0, first, first + kRoundedAtOnce);
      round_masters(own.narrow(0, first, masters.numel()), masters,
                    offload::view_as(rounding_, masters.numel(), at::kFloat));
    }
  } else if (own.data_ptr() != source.data_ptr()) {
    own.copy_(source, /*non_blocking=*/true);
  }
  span.reset();
  offload::Fence uploaded(upload);
  if (!bucket.sliced()) {
    return uploaded;
  }
  const c10::Stream& collective = rank_.device.collective();
  uploaded.hold(collective);
  on_stream.reset_stream(collective);
  span = rank_.timeline.span(offload::Lane::Collective, "gather " + bucket.name, collective);
  if (bucket.in_place) {
    rank_.world.barrier();
  } else {
    rank_.communicator.all_gather(whole);
  }
  return offload::Fence(collective);
}

at::Tensor Courier::values(Bucket& bucket, std::size_t parameter) {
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

at::Tensor Courier::gather_values(const Bucket& bucket) const {
  at::Tensor whole = at::empty({bucket.numel}, bucket.value_type());
  whole.narrow(0, bucket.share.begin, bucket.share.size()).copy_(bucket.read(bucket.share));
  rank_.world.all_gather({static_cast<std::byte*>(whole.data_ptr()), whole.nbytes()});
  return whole;
}

void Courier::serve(std::int64_t key) {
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
