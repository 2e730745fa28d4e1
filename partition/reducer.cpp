#include "partition/reducer.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <string>
#include <utility>

namespace dt::partition {

void Reducer::submit(GradientBucket& target, std::vector<Gradient> gradients, double loss_scale) {
  target.last_submitted = ++submitted_;
  // The factor is 1 unless another optimizer has changed the loss scale in the middle of this one's window.
  const double rescale = target.window.loss_scale / loss_scale;
  if (const at::Tensor& sum = target.local_sum.whole; sum.defined()) {
    if (!std::exchange(target.local_sum_pending, true)) {
      reclaim(target.local_sum);
      sum.zero_();
    }
    for (const Gradient& gradient : gradients) {
      place_of(gradient, target.bucket, sum).add_(gradient.values.to(sum.device()), rescale);
    }
    if (target.window.micro_batches >= accumulation_steps_) {
      flush(target);
    }
    return;
  }
  SendBuffer& buffer = buffers_.at(submitted_ % buffers_.size());
  reclaim(buffer);
  std::ranges::stable_sort(gradients, {}, &Gradient::parameter);
  reduction_->fill(buffer, target.bucket, gradients);
  send(target, buffer, rescale);
  if (!buffer.ticket) { // The sum is done, and the next gradients can have this memory while it is in the cache.
    buffer.pieces.clear();
  }
}

void Reducer::flush(GradientBucket& target) {
  if (std::exchange(target.local_sum_pending, false)) {
    send(target, target.local_sum, 1);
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

void Reducer::send(GradientBucket& target, SendBuffer& buffer, double scale) {
  const bool first = !std::exchange(target.reduced, true);
  target.sink.expect(first);
  const offload::Fence filled(rank_.device.current());
  auto reduce = [this, &target, &buffer, filled, first, mean = scale / rank_.world.size(),
                 sent_at = rank_.device.clock().now()] {
    rank_.device.clock().reach(sent_at);
    const c10::Stream& stream = rank_.device.collective();
    filled.hold(stream);
    const c10::StreamGuard on_stream(stream);
    auto span = rank_.timeline.span(offload::Lane::Collective, "reduce " + target.bucket.name, stream);
    const at::Tensor shard = reduction_->sum(buffer, target, first, mean);
    span.reset();
    buffer.free = target.sink.receive(shard, first);
  };
  last_ = buffer.ticket =
      rank_.sequencer.join("reducing bucket " + std::to_string(target.bucket.id), std::move(reduce));
}

} // namespace dt::partition
