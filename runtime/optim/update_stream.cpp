#include "runtime/optim/update_stream.h"

#include <ATen/ops/arange.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <utility>

#include "runtime/optim/state_store.h"

namespace dt::runtime {
namespace {

/// One piece is uploaded, one updated and one downloaded.
constexpr std::int64_t kPiecesInFlight = 3;
/// A block of a large model makes about this part of all that backward sends to the host.
constexpr std::int64_t kBurstDivisor = 32;

/// Each array of a piece starts where vectorised kernels want it.
std::int64_t room_for(std::int64_t entries, std::size_t entry_size) {
  return offload::round_up(entries * static_cast<std::int64_t>(entry_size), offload::kAlignment);
}

/// The bytes that come back to the host for that many of a bucket's elements.
std::int64_t written_bytes(const Bucket& bucket, const StateOptions& options, std::int64_t elements) {
  std::int64_t bytes = room_for(elements, c10::elementSize(bucket.dtype));
  for (const StateArray& array : stored_arrays(bucket, options)) {
    bytes += room_for(elements / array.block, c10::elementSize(array.dtype));
  }
  return bytes;
}

std::int64_t ring_bytes(const StateOptions& options, std::int64_t piece) {
  std::int64_t widest = 0;
  std::int64_t sent_in_backward = options.total_shard_bytes;
  for (const Bucket* bucket : options.streamed) {
    const std::size_t gradient_size = options.accumulates ? sizeof(float) : c10::elementSize(bucket->dtype);
    widest = std::max(widest, written_bytes(*bucket, options, piece) + room_for(piece, gradient_size));
    if (!options.keeps_gradients) {
      sent_in_backward += written_bytes(*bucket, options, bucket->shard.size()) - bucket->shard_bytes();
    }
  }
  return std::max(kPiecesInFlight * widest, sent_in_backward / kBurstDivisor);
}

} // namespace

UpdateStream::UpdateStream(const RankContext& rank, const StateOptions& options)
    : rank_(rank),
      rule_(options.rule),
      rule_arrays_(rule_.arrays()),
      piece_(std::min(kDevicePiece, options.largest_shard)),
      ring_(rank.memory.on_device(Purpose::TransferBuffers, ring_bytes(options, piece_), at::kByte)) {
  const auto take = [&] { return rank.memory.on_device(Purpose::TransferBuffers, piece_, at::kFloat); };
  if (!rule_.is_fused()) {
    gradient_ = take();
  }
  for (const Bucket* bucket : options.streamed) {
    if (bucket->dtype == at::kBFloat16 && rule_.keeps_masters(bucket->dtype) && !masters_.defined()) {
      masters_ = take();
    }
    while (scratch_.size() < rule_.scratch_count(bucket->dtype)) {
      scratch_.push_back(take());
    }
  }
  if (std::ranges::any_of(rule_arrays_, [](const StateArray& array) { return array.block > 1; })) {
    blocks_ = rank.memory.on_device(Purpose::TransferBuffers, piece_ / offload::kAlignment, at::kInt);
  }
}

bool UpdateStream::can_park(const at::Tensor& gradient) const {
  return 2 * static_cast<std::int64_t>(gradient.nbytes()) <= ring_.size();
}

at::Tensor UpdateStream::park(const at::Tensor& gradient) {
  const auto [bytes, guards] = ring_.take(static_cast<std::int64_t>(gradient.nbytes()));
  for (const offload::Fence& guard : guards) {
    guard.hold(rank_.device.current());
  }
  return bytes.view(gradient.scalar_type()).copy_(gradient);
}

// Update::readers need no wait: they read the home on the upload stream, which each download here follows.
offload::Fence UpdateStream::update(const Bucket& bucket, const Shard& shard, const Update& update) {
  shard.written.hold(rank_.device.upload());
  for (const Segment& segment : update.segments) {
    const std::int64_t end = offload::round_up(segment.range.end, offload::kAlignment);
    for (std::int64_t begin = segment.range.begin; begin < end; begin += piece_) {
      update_piece(bucket, shard, update, segment, {begin, std::min(begin + piece_, end)});
    }
  }
  return offload::Fence(rank_.device.download());
}

void UpdateStream::update_piece(const Bucket& bucket, const Shard& shard, const Update& update, const Segment& segment,
                                Range piece) {
  const offload::Device& device = rank_.device;
  const c10::Stream compute = device.current();
  const auto part_of = [&](const at::Tensor& array, std::int64_t block = 1) {
    return array.narrow(0, (piece.begin - bucket.shard.begin) / block, piece.size() / block);
  };
  // The rule's arrays come first, then the masters' rest if there is one, the weights, and a gradient from the host.
  std::vector<at::Tensor> homes;
  for (const at::Tensor& array : shard.arrays) {
    homes.push_back(part_of(array, homes.size() < rule_arrays_.size() ? rule_arrays_[homes.size()].block : 1));
  }
  const std::size_t weights = homes.size();
  homes.push_back(part_of(shard.weights));
  if (shard.gradient.is_cpu()) {
    homes.push_back(part_of(shard.gradient));
  }
  std::vector<std::int64_t> offsets{0};
  for (const at::Tensor& home : homes) {
    offsets.push_back(offsets.back() + room_for(home.numel(), home.itemsize()));
  }

  const auto [bytes, guards] = ring_.take(offsets.back());
  for (const offload::Fence& guard : guards) {
    guard.hold(device.upload());
  }
  c10::StreamGuard on_stream(device.upload());
  auto span = rank_.timeline.span(offload::Lane::Upload, "update " + bucket.name, device.upload());
  std::vector<at::Tensor> visitors;
  for (std::size_t index = 0; index < homes.size(); ++index) {
    const at::Tensor& home = homes[index];
    visitors.push_back(
        bytes.narrow(0, offsets[index], static_cast<std::int64_t>(home.nbytes())).view(home.scalar_type()));
    if (index != weights || !update.resident.defined()) {
      visitors.back().copy_(home, /*non_blocking=*/true);
    }
  }
  span.reset();

  offload::Fence(device.upload()).hold(compute);
  on_stream.reset_stream(compute);
  span = rank_.timeline.span(offload::Lane::Compute, "update " + bucket.name, compute);
  const at::Tensor values = update.resident.defined() ? part_of(update.resident) : visitors[weights];
  step({.options = segment.options,
        .step = segment.step,
        .weights = values,
        .gradient = shard.gradient.is_cpu() ? visitors.back() : part_of(shard.gradient),
        .arrays = {visitors.begin(), visitors.begin() + std::ssize(rule_arrays_)},
        .block_indices = block_indices(bucket, piece),
        .gradient_factor = update.gradient_factor},
       weights > rule_arrays_.size() ? visitors[weights - 1] : at::Tensor());
  if (update.resident.defined()) { // The pager may give that place away before the link is free.
    visitors[weights].copy_(values);
  }
  span.reset();

  offload::Fence(compute).hold(device.download());
  on_stream.reset_stream(device.download());
  span = rank_.timeline.span(offload::Lane::Download, "update " + bucket.name, device.download());
  for (std::size_t index = 0; index <= weights; ++index) {
    homes[index].copy_(visitors[index], /*non_blocking=*/true);
  }
  ring_.release(offload::Fence(device.download()));
}

// See offload::MasterWeights for what the rest holds.
void UpdateStream::step(TensorRun run, const at::Tensor& rest) const {
  const at::Tensor weights = run.weights;
  for (const at::Tensor& buffer : scratch_) {
    run.scratch.push_back(buffer.narrow(0, 0, weights.numel()));
  }
  const bool is_split = rest.defined() && weights.scalar_type() == at::kBFloat16;
  if (is_split) {
    run.weights = masters_.narrow(0, 0, weights.numel()).copy_(weights);
    run.weights.view(at::kInt).add_(rest);
  } else if (rest.defined()) {
    run.weights = rest;
  }
  if (rule_.is_fused()) {
    run.rounded = rest.defined() ? weights : at::Tensor();
    rule_.step(run);
  } else {
    run.gradient = gradient_.narrow(0, 0, weights.numel()).copy_(run.gradient);
    if (const double factor = std::exchange(run.gradient_factor, 1); factor != 1) {
      run.gradient.mul_(factor);
    }
    rule_.step(run);
    if (rest.defined()) {
      offload::round_masters(weights, run.weights, run.gradient);
    }
  }
  if (is_split) {
    rest.copy_(run.weights.view(at::kInt)); // The conversion keeps the low 16 bits.
  }
}

at::Tensor UpdateStream::block_indices(const Bucket& bucket, Range piece) const {
  if (!blocks_.defined()) {
    return {};
  }
  constexpr std::int64_t kBlock = offload::kAlignment;
  for (const Parameter& parameter : bucket.parameters) {
    if (const Range part = parameter.range.intersect(piece); !part.empty()) {
      at::Tensor indices = blocks_.narrow(0, (part.begin - piece.begin) / kBlock, (part.size() + kBlock - 1) / kBlock);
      const std::int64_t first = (part.begin - parameter.range.begin) / kBlock;
      at::arange_out(indices, first, first + indices.numel(), 1);
    }
  }
  return blocks_.narrow(0, 0, piece.size() / kBlock);
}

} // namespace dt::runtime
