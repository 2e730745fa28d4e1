#include "partition/reduction.h"

#include <algorithm>

namespace dt::partition {
namespace {

/// Packs the gradients into one buffer on the device, and reduce-scatters that.
class PackedReduction : public Reduction {
 public:
  explicit PackedReduction(const RankContext& rank) : rank_(rank) {}

  void reserve(const GradientBucket& gradients, std::span<SendBuffer> buffers) override {
    const Bucket& bucket = gradients.bucket;
    for (SendBuffer& buffer : buffers) {
      buffer.whole.reset();
      grow(buffer.bytes, bucket.bytes());
    }
    const at::ScalarType widest = gradients.local_sum.whole.defined() ? at::kFloat : bucket.dtype;
    grow(scratch_, std::max<std::int64_t>(rank_.communicator.scratch_bytes(bucket.numel, widest), 1));
  }

  void fill(SendBuffer& buffer, const Bucket& bucket, const std::vector<Gradient>& gradients) const override {
    buffer.whole = offload::view_as(buffer.bytes, bucket.numel, bucket.dtype);
    std::int64_t filled = 0;
    const auto zero_until = [&](std::int64_t end) {
      if (filled < end) {
        buffer.whole.narrow(0, filled, end - filled).zero_();
      }
    };
    for (const Gradient& gradient : gradients) {
      const Range range = bucket.parameters[gradient.parameter].range;
      if (range.begin < filled) { // This is a second gradient for the same parameter.
        place_of(gradient, bucket, buffer.whole).add_(gradient.values.to(buffer.whole.device()));
      } else {
        zero_until(range.begin);
        place_of(gradient, bucket, buffer.whole).copy_(gradient.values);
        filled = range.end;
      }
    }
    zero_until(bucket.numel);
  }

  [[nodiscard]] at::Tensor sum(const SendBuffer& buffer, const GradientBucket& target, bool /*first*/,
                               double scale) const override {
    const Bucket& bucket = target.bucket;
    if (bucket.is_sharded()) {
      rank_.communicator.reduce_scatter(buffer.whole, scratch_, scale);
    } else {
      rank_.communicator.all_reduce(buffer.whole, scratch_, scale);
    }
    return buffer.whole.narrow(0, bucket.shard.begin, bucket.shard.size());
  }

 protected:
  void grow(at::Tensor& buffer, std::int64_t bytes) const {
    if (!buffer.defined() || buffer.numel() < bytes) {
      buffer.reset();
      buffer = rank_.memory.on_device(offload::Purpose::TransferBuffers, bytes, at::kByte);
    }
  }

  RankContext rank_;
  at::Tensor scratch_;
};

/// On the CPU, sums the gradients from autograd's tensors straight into their home.
class InPlaceReduction final : public PackedReduction {
 public:
  using PackedReduction::PackedReduction;

  void reserve(const GradientBucket& gradients, std::span<SendBuffer> /*buffers*/) override {
    grow(scratch_, gradients.bucket.shard_bytes());
  }

  void fill(SendBuffer& buffer, const Bucket& bucket, const std::vector<Gradient>& gradients) const override {
    for (const Gradient& gradient : gradients) {
      const Range range = bucket.parameters[gradient.parameter].range;
      if (range.empty()) {
        continue;
      }
      const at::Tensor values = gradient.values.to(bucket.dtype).contiguous().view(-1);
      if (!buffer.pieces.empty() && buffer.pieces.back().offset == range.begin) {
        buffer.pieces.back().values = buffer.pieces.back().values.add(values);
      } else {
        buffer.pieces.push_back({range.begin, values});
      }
    }
  }

  [[nodiscard]] at::Tensor sum(const SendBuffer& buffer, const GradientBucket& target, bool first,
                               double scale) const override {
    if (buffer.whole.defined()) { // A local sum is packed already.
      return PackedReduction::sum(buffer, target, first, scale);
    }
    const Bucket& bucket = target.bucket;
    at::Tensor shard = first ? target.sink.first_gradient_place() : at::Tensor();
    if (!shard.defined()) {
      shard = offload::view_as(scratch_, bucket.shard.size(), bucket.dtype);
    }
    if (bucket.is_sharded()) {
      rank_.communicator.reduce_scatter(shard, buffer.pieces, scale);
    } else {
      const Range own = shard_of(bucket.numel, rank_.world.rank(), rank_.world.size());
      rank_.communicator.reduce_scatter(shard.narrow(0, own.begin, own.size()), buffer.pieces, scale);
      rank_.communicator.all_gather(shard);
    }
    return shard;
  }
};

} // namespace

std::unique_ptr<Reduction> reduction_for(const RankContext& rank) {
  if (rank.device.backend().works_in_place && rank.communicator.sums_pieces()) {
    return std::make_unique<InPlaceReduction>(rank);
  }
  return std::make_unique<PackedReduction>(rank);
}

at::Tensor place_of(const Gradient& gradient, const Bucket& bucket, const at::Tensor& whole) {
  const Range range = bucket.parameters[gradient.parameter].range;
  return whole.narrow(0, range.begin, range.size()).view(gradient.values.sizes());
}

} // namespace dt::partition
