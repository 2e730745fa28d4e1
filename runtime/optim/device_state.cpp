#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <mutex>

#include "runtime/optim/coded_update.h"
#include "runtime/optim/optimizer_state.h"

namespace dt::runtime {
namespace {

using offload::codes::kBlock;
using offload::codes::Rounded;

/// Coded moments are updated this many at a time: enough to outlast the launches of their operators.
constexpr std::int64_t kPiece = std::int64_t{1} << 22;

c10::Stream reading_stream(const offload::Device& device) {
  return device.id().is_cpu() ? device.current()
                              : c10::impl::VirtualGuardImpl(device.id().type()).getStreamFromGlobalPool(device.id());
}

class DeviceTier final : public StateTier {
 public:
  DeviceTier(const RankContext& owner, const StateOptions& settings)
      : rank(owner),
        options(settings),
        coded(options.type != StateType::Fp32),
        piece(coded ? std::min(kPiece, options.largest_share) : options.largest_share),
        reading(reading_stream(rank.device)) {}

  std::unique_ptr<OptimizerState> make_state(Bucket& bucket) override;

  RankContext rank;
  StateOptions options;
  bool coded;
  std::int64_t piece;
  /// For copies to the host that must not queue behind training.
  c10::Stream reading;
  /// A piece each, in fp32: the gradient, and then the bits of the rounding; decoded moments; weights without masters.
  std::vector<at::Tensor> scratch;
  /// Weights whose home is on the host, during their update.
  at::Tensor visiting;
};

class DeviceState final : public OptimizerState {
 public:
  DeviceState(DeviceTier& tier, Bucket& bucket)
      : tier_(tier), bucket_(bucket), layout_(moment_arrays(tier.options.type)) {
    const auto take = [&](const char* name, at::ScalarType dtype, std::int64_t block = 1) {
      return tier.rank.memory.on_device(name, bucket.share.size() / block, dtype).zero_();
    };
    gradient_ = take("gradients", tier.options.accumulates ? at::kFloat : bucket.dtype);
    for (const StateArray& array : layout_) {
      arrays_.push_back(take("optimizer state", array.dtype, array.block));
    }
    if (keeps_masters(tier.options.type, bucket.dtype)) {
      masters_ = take("optimizer state", at::kFloat);
    }
    if (!bucket.original().defined()) {
      bucket.unrounded = masters_;
    }
    if (tier.coded) {
      blocks_ = take("optimizer state", at::kInt, kBlock);
      for (const Parameter& parameter : bucket.parameters) {
        if (const Range range = parameter.range.intersect(bucket.share); !range.empty()) {
          at::Tensor indices = entries(blocks_, range, kBlock);
          const std::int64_t first = (range.begin - parameter.range.begin) / kBlock;
          at::arange_out(indices, first, first + indices.numel(), 1);
        }
      }
    }
    mark_change();
  }

  [[nodiscard]] at::Tensor read(Range range) const override {
    return hollow() ? at::empty({range.size()}, at::kFloat)
                    : download(entries(masters_.defined() ? masters_ : bucket_.original(), range)).to(at::kFloat);
  }

  void write(Range range, const at::Tensor& values) override {
    if (hollow()) {
      return;
    }
    if (masters_.defined()) {
      entries(masters_, range).copy_(values);
    }
    if (!bucket_.unrounded.defined()) {
      entries(bucket_.original(), range).copy_(rounded_masters(values, bucket_.dtype));
    }
    mark_change();
  }

  offload::Fence receive(const at::Tensor& reduced, bool first) override {
    if (first) {
      gradient_.copy_(reduced);
    } else {
      gradient_.add_(reduced);
    }
    received_ = offload::Fence(tier_.rank.device.collective());
    return received_;
  }

  // One fp32 sum over a whole bucket would lose percents, so short rows are summed in fp32 and the rows in double.
  at::Tensor sum_of_squares() override {
    received_.hold(tier_.rank.device.current());
    const at::Tensor rows = gradient_.view({-1, partition::kAlignment});
    return at::linalg_vector_norm(rows, 2, at::IntArrayRef{1}, false, at::kFloat).to(at::kDouble).square_().sum();
  }

  [[nodiscard]] std::vector<StateArray> arrays() const override { return layout_; }

  [[nodiscard]] at::Tensor read_array(std::size_t array, Range range) const override {
    const at::Tensor stored = entries(arrays_.at(array), range, layout_[array].block);
    return hollow() ? at::empty(stored.sizes(), stored.scalar_type()) : download(stored);
  }

  void write_array(std::size_t array, Range range, const at::Tensor& values) override {
    entries(arrays_.at(array), range, layout_[array].block).copy_(values);
    mark_change();
  }

  void update(Update update) override {
    if (update.saved.valid()) {
      update.saved.wait();
    }
    const c10::Stream stream = tier_.rank.device.current();
    for (const offload::Fence& reader : update.readers) {
      reader.hold(stream);
    }
    const auto span = tier_.rank.timeline.span(offload::Lane::Compute, "update " + bucket_.name, stream);
    const bool visiting = bucket_.host.defined();
    const at::Tensor weights =
        visiting ? offload::view_as(tier_.visiting, bucket_.share.size(), bucket_.dtype) : bucket_.device;
    if (visiting && !masters_.defined()) {
      weights.copy_(bucket_.host, /*non_blocking=*/true);
    }
    if (tier_.coded) {
      update_coded(masters_.defined() ? masters_ : weights, update);
    } else {
      update_exact(masters_.defined() ? masters_ : weights, update);
    }
    if (masters_.defined() && !bucket_.unrounded.defined()) {
      for (const Range piece : pieces(bucket_.share)) {
        round_masters(entries(weights, piece), entries(masters_, piece), scratch(0, piece));
      }
    }
    if (visiting) {
      bucket_.host.copy_(weights, /*non_blocking=*/true);
    }
    update.change->done = mark_change();
  }

 private:
  [[nodiscard]] bool hollow() const { return tier_.rank.device.backend().hollow; }

  [[nodiscard]] at::Tensor entries(const at::Tensor& array, Range range, std::int64_t block = 1) const {
    return array.narrow(0, (range.begin - bucket_.share.begin) / block, (range.size() + block - 1) / block);
  }

  [[nodiscard]] at::Tensor scratch(std::size_t index, Range piece) const {
    return tier_.scratch.at(index).narrow(0, 0, piece.size());
  }

  /// Whole blocks, with the padding that follows the range.
  [[nodiscard]] std::vector<Range> pieces(Range range) const {
    const std::int64_t end = (range.end + kBlock - 1) / kBlock * kBlock;
    std::vector<Range> result;
    for (std::int64_t begin = range.begin; begin < end; begin += tier_.piece) {
      result.push_back({begin, std::min(begin + tier_.piece, end)});
    }
    return result;
  }

  offload::Fence mark_change() {
    const std::scoped_lock lock(mutex_);
    changed_ = offload::Fence(tier_.rank.device.current());
    return changed_;
  }

  [[nodiscard]] at::Tensor download(const at::Tensor& source) const {
    std::unique_lock lock(mutex_);
    const offload::Fence changed = changed_;
    lock.unlock();
    const c10::StreamGuard on_stream(tier_.reading);
    changed.await(); // By the host, since the source may be its memory.
    return source.to(at::kCPU, source.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  }

  static void adamw(const Segment& segment, const at::Tensor& masters, const at::Tensor& gradient,
                    const at::Tensor& mean, const at::Tensor& square) {
    const AdamW& options = segment.options;
    at::_fused_adamw_({masters}, {gradient}, {mean}, {square}, {}, {at::full({}, segment.step, masters.options())},
                      options.lr, options.beta1, options.beta2, options.weight_decay, options.eps, /*amsgrad=*/false,
                      /*maximize=*/false);
  }

  /// In fp32, unscaled and clipped.
  [[nodiscard]] at::Tensor take_gradient(Range piece, double factor) const {
    const at::Tensor stored = entries(gradient_, piece);
    const at::Tensor gradient = stored.scalar_type() == at::kFloat ? stored : scratch(0, piece).copy_(stored);
    return factor == 1 ? gradient : gradient.mul_(factor);
  }

  void update_exact(const at::Tensor& masters, const Update& update) const {
    const at::Tensor gradient = take_gradient(bucket_.share, update.gradient_factor);
    for (const Segment& segment : update.segments) {
      const Range range = segment.range;
      adamw(segment, entries(masters, range), entries(gradient, range), entries(arrays_[0], range),
            entries(arrays_[1], range));
    }
  }

  /// `target` is the masters, or bf16 weights that have none.
  void update_coded(const at::Tensor& target, const Update& update) const {
    const auto rows = [](const at::Tensor& flat) { return flat.view({-1, kBlock}); };
    for (const Segment& segment : update.segments) {
      for (const Range piece : pieces(segment.range)) {
        const auto column = [&](const at::Tensor& array) { return entries(array, piece, kBlock).unsqueeze(1); };
        const CodedMoment coded_mean{Rounded::Mean, rows(entries(arrays_[0], piece)), column(arrays_[2])};
        const CodedMoment coded_square{Rounded::Square, rows(entries(arrays_[1], piece)), column(arrays_[3])};
        const at::Tensor mean = rows(scratch(1, piece));
        const at::Tensor square = rows(scratch(2, piece));
        decode(coded_mean, mean);
        decode(coded_square, square);

        const at::Tensor stored = rows(entries(target, piece));
        const bool exact = stored.scalar_type() == at::kFloat;
        const at::Tensor masters = exact ? stored : rows(scratch(3, piece)).copy_(stored);
        adamw(segment, masters, rows(take_gradient(piece, update.gradient_factor)), mean, square);

        const StochasticRounding rounding{segment.step, column(blocks_), rows(scratch(0, piece))};
        rounding.encode(mean, coded_mean);
        rounding.encode(square, coded_square);
        if (!exact) {
          rounding.to_bf16(masters, stored);
        }
      }
    }
  }

  DeviceTier& tier_;
  Bucket& bucket_;
  std::vector<StateArray> layout_;
  std::vector<at::Tensor> arrays_;
  at::Tensor gradient_;
  /// Undefined where the weights are all there is.
  at::Tensor masters_;
  /// Beside coded moments, each block's index within its parameter.
  at::Tensor blocks_;
  offload::Fence received_;
  mutable std::mutex mutex_;
  offload::Fence changed_;
};

std::unique_ptr<OptimizerState> DeviceTier::make_state(Bucket& bucket) {
  const bool narrow = bucket.dtype != at::kFloat;
  const bool lone = !keeps_masters(options.type, bucket.dtype) && narrow;
  const std::size_t buffers = coded ? 3 + static_cast<std::size_t>(lone) : static_cast<std::size_t>(narrow);
  while (scratch.size() < buffers) {
    scratch.push_back(rank.memory.on_device("transfer buffers", piece, at::kFloat));
  }
  if (bucket.host.defined() && !visiting.defined()) {
    visiting = rank.memory.on_device("transfer buffers", options.largest_share_bytes, at::kByte);
  }
  return std::make_unique<DeviceState>(*this, bucket);
}

} // namespace

std::unique_ptr<StateTier> device_tier(const RankContext& rank, const StateOptions& options) {
  return std::make_unique<DeviceTier>(rank, options);
}

} // namespace dt::runtime
