#include "runtime/reducer.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <string>
#include <utility>

namespace dt::runtime {
namespace {

at::Tensor place_of(const Gradient& gradient, const Bucket& bucket, const at::Tensor& whole) {
  const Range range = bucket.parameters[gradient.parameter].range;
  return whole.narrow(0, range.begin, range.size()).view(gradient.values.sizes());
}

void pack(const Bucket& bucket, std::vector<Gradient>& gradients, const at::Tensor& whole) {
  std::ranges::stable_sort(gradients, {}, &Gradient::parameter);
  std::int64_t filled = 0;
  const auto zero_until = [&](std::int64_t end) {
    if (filled < end) {
      whole.narrow(0, filled, end - filled).zero_();
    }
  };
  for (Gradient& gradient : gradients) {
    const Range range = bucket.parameters[gradient.parameter].range;
    if (range.begin < filled) { // A second gradient for the same parameter.
      place_of(gradient, bucket, whole).add_(gradient.values.to(whole.device()));
    } else {
      zero_until(range.begin);
      place_of(gradient, bucket, whole).copy_(gradient.values);
      filled = range.end;
    }
  }
  zero_until(bucket.numel);
}

std::vector<comm::Piece> pieces_of(const Bucket& bucket, std::vector<Gradient>& gradients) {
  std::ranges::stable_sort(gradients, {}, &Gradient::parameter);
  std::vector<comm::Piece> pieces;
  pieces.reserve(gradients.size());
  for (const Gradient& gradient : gradients) {
    const Range range = bucket.parameters[gradient.parameter].range;
    const at::Tensor values = gradient.values.to(bucket.dtype).contiguous().view(-1);
    if (range.empty()) {
      continue;
    }
    if (!pieces.empty() && pieces.back().offset == range.begin) { // A second gradient for the same parameter.
      pieces.back().values = pieces.back().values.add(values);
    } else {
      pieces.push_back({range.begin, values});
    }
  }
  return pieces;
}

} // namespace

void Reducer::reserve(const TrainedBucket& trained) {
  const auto grow = [&](at::Tensor& buffer, std::int64_t bytes) {
    if (!buffer.defined() || buffer.numel() < bytes) {
      buffer.reset();
      buffer = rank_.memory.on_device("transfer buffers", bytes, at::kByte);
    }
  };
  const Bucket& bucket = trained.bucket;
  if (rank_.communicator.sums_pieces()) {
    grow(scratch_, bucket.share_bytes());
    return;
  }
  for (SendBuffer& buffer : buffers_) {
    grow(buffer.data, bucket.bytes());
  }
  const at::ScalarType widest = trained.local_sum.data.defined() ? at::kFloat : bucket.dtype;
  grow(scratch_, std::max<std::int64_t>(rank_.communicator.scratch_bytes(bucket.numel, widest), 1));
}

void Reducer::submit(TrainedBucket& trained, std::vector<Gradient> gradients, double loss_scale) {
  const Bucket& bucket = trained.bucket;
  trained.last_submitted = ++submitted_;
  // Not 1 only if another optimizer changed the loss scale in the middle of this one's window.
  const double rescale = trained.window.loss_scale / loss_scale;
  if (const at::Tensor& sum = trained.local_sum.data; sum.defined()) {
    if (!std::exchange(trained.local_sum_pending, true)) {
      reclaim(trained.local_sum);
      sum.zero_();
    }
    for (const Gradient& gradient : gradients) {
      place_of(gradient, bucket, sum).add_(gradient.values.to(sum.device()), rescale);
    }
    if (trained.window.micro_batches >= accumulation_steps_) {
      flush(trained);
    }
    return;
  }
  SendBuffer& buffer = buffers_.at(submitted_ % buffers_.size());
  reclaim(buffer);
  if (rank_.communicator.sums_pieces()) {
    buffer.pieces = pieces_of(bucket, gradients);
    send(trained, buffer, {}, rescale);
    if (!buffer.ticket) { // It is done, and the next gradients can have this memory while it is in the cache.
      buffer.pieces.clear();
    }
    return;
  }
  const at::Tensor whole = offload::view_as(buffer.data, bucket.numel, bucket.dtype);
  pack(bucket, gradients, whole);
  send(trained, buffer, whole, rescale);
}

void Reducer::flush(TrainedBucket& trained) {
  if (std::exchange(trained.local_sum_pending, false)) {
    send(trained, trained.local_sum, trained.local_sum.data, 1);
  }
}

void Reducer::drain() {
  rank_.sequencer.wait(last_);
  for (SendBuffer& buffer : buffers_) {
    buffer.pieces.clear();
  }
}

void Reducer::reclaim(SendBuffer& buffer) const {
  rank_.sequencer.wait(buffer.ticket);
  buffer.free.hold(rank_.device.current());
  buffer.pieces.clear();
}

void Reducer::send(TrainedBucket& trained, SendBuffer& buffer, const at::Tensor& whole, double scale) {
  const bool first = !std::exchange(trained.reduced, true);
  trained.state->expect(first);
  const offload::Fence packed(rank_.device.current());
  auto reduce = [this, &trained, &buffer, whole, packed, first, mean = scale / rank_.world.size(),
                 sent_at = rank_.device.clock().now()] {
    rank_.device.clock().reach(sent_at);
    const Bucket& bucket = trained.bucket;
    packed.hold(rank_.device.collective());
    const c10::StreamGuard on_stream(rank_.device.collective());
    auto span = rank_.timeline.span(offload::Lane::Collective, "reduce " + bucket.name, rank_.device.collective());
    const at::Tensor share =
        whole.defined() ? sum_whole(bucket, whole, mean) : sum_pieces(trained, buffer.pieces, first, mean);
    span.reset();
    buffer.free = trained.state->receive(share, first);
  };
  last_ = buffer.ticket =
      rank_.sequencer.join("reducing bucket " + std::to_string(trained.bucket.id), std::move(reduce));
}

at::Tensor Reducer::sum_whole(const Bucket& bucket, const at::Tensor& whole, double scale) const {
  if (bucket.sliced()) {
    rank_.communicator.reduce_scatter(whole, scratch_, scale);
  } else {
    rank_.communicator.all_reduce(whole, scratch_, scale);
  }
  return whole.narrow(0, bucket.share.begin, bucket.share.size());
}

at::Tensor Reducer::sum_pieces(const TrainedBucket& trained, comm::Pieces pieces, bool first, double scale) const {
  const Bucket& bucket = trained.bucket;
  at::Tensor share = first ? trained.state->first_gradient_place() : at::Tensor();
  if (!share.defined()) {
    share = offload::view_as(scratch_, bucket.share.size(), bucket.dtype);
  }
  if (bucket.sliced()) {
    rank_.communicator.reduce_scatter(share, pieces, scale);
  } else {
    const Range own = partition::slice_of(bucket.numel, rank_.world.rank(), rank_.world.size());
    rank_.communicator.reduce_scatter(share.narrow(0, own.begin, own.size()), pieces, scale);
    rank_.communicator.all_gather(share);
  }
  return share;
}

} // namespace dt::runtime
