#include <ATen/ops/arange.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <mutex>

#include "runtime/optim/optimizer_state.h"
#include "runtime/paging/pager.h"

namespace dt::runtime {
namespace {

using offload::kAlignment;

c10::Stream reading_stream(const offload::Device& device) {
  return device.id().is_cpu() ? device.current()
                              : c10::impl::VirtualGuardImpl(device.id().type()).getStreamFromGlobalPool(device.id());
}

class DeviceTier final : public StateTier {
 public:
  DeviceTier(const RankContext& owner, const StateOptions& settings, Pager& borrower)
      : rank(owner),
        options(settings),
        pager(borrower),
        piece(std::min(options.rule.scratch_count(at::kFloat) > 0 ? kDevicePiece : 4 * kDevicePiece,
                       options.largest_shard)),
        reading(reading_stream(rank.device)) {}

  std::unique_ptr<OptimizerState> make_state(Bucket& bucket) override;

  void release_gradients() override {
    if (!gradients.defined()) {
      return;
    }
    const offload::Fence now(rank.device.current());
    std::vector<offload::Slab::Guard> last_uses;
    for (const auto& [bucket, range] : places) {
      last_uses.push_back({range.begin, range.end, updated.contains(bucket) ? updated.at(bucket) : now});
    }
    pager.borrow({gradients, std::move(last_uses)});
  }

  void recall_gradients() {
    updated.clear();
    if (gradients.defined()) {
      pager.recall(gradients);
    }
  }

  [[nodiscard]] at::Tensor take_gradient(const Bucket& bucket) {
    if (options.accumulates) {
      return rank.memory.on_device(Purpose::Gradients, bucket.shard.size(), at::kFloat).zero_();
    }
    if (!gradients.defined()) {
      gradients = rank.memory.on_device(Purpose::Gradients, options.total_shard_bytes, at::kByte).zero_();
    }
    const std::int64_t begin = std::exchange(taken, taken + bucket.shard_bytes());
    places[bucket.id] = {begin, taken};
    return gradients.narrow(0, begin, bucket.shard_bytes()).view(bucket.dtype);
  }

  RankContext rank;
  StateOptions options;
  Pager& pager;
  /// Gradients that do not accumulate are idle for most of a step, so they lie in one block that can be lent.
  at::Tensor gradients;
  std::int64_t taken = 0;
  /// Each bucket has these bytes of that block. Those that this step has updated are free from these points on.
  std::map<int, Range> places;
  std::map<int, offload::Fence> updated;
  std::int64_t piece;
  /// For copies to the host that must not queue behind training.
  c10::Stream reading;
  /// These hold a piece each, in fp32: a copy of the gradient, and what the rule asks for.
  at::Tensor widened;
  std::vector<at::Tensor> scratch;
  /// Weights whose home is on the host are here during their update.
  at::Tensor visiting;
};

class DeviceState final : public OptimizerState {
 public:
  DeviceState(DeviceTier& tier, Bucket& bucket)
      : tier_(tier),
        bucket_(bucket),
        weights_(bucket.home->memory()),
        layout_(tier.options.rule.arrays()),
        statistics_(tier.options.rule, bucket, [&](std::int64_t count) {
          return tier.rank.memory.on_device(Purpose::OptimizerState, count, at::kFloat).zero_();
        }) {
    const auto take = [&](Purpose purpose, at::ScalarType dtype, std::int64_t block = 1) {
      return tier.rank.memory.on_device(purpose, bucket.shard.size() / block, dtype).zero_();
    };
    if (tier.options.keeps_gradients) {
      gradient_ = tier.take_gradient(bucket);
    }
    for (const StateArray& array : layout_) {
      arrays_.push_back(take(Purpose::OptimizerState, array.dtype, array.block));
    }
    if (weights_.scalar_type() != bucket.dtype) { // The home holds the masters, and rounds them when it is fetched.
      masters_ = std::exchange(weights_, {});
    } else if (tier.options.rule.keeps_masters(bucket.dtype)) {
      masters_ = take(Purpose::OptimizerState, at::kFloat);
    }
    if (std::ranges::any_of(layout_, [](const StateArray& array) { return array.block > 1; })) {
      blocks_ = take(Purpose::OptimizerState, at::kInt, kAlignment);
      for (const Parameter& parameter : bucket.parameters) {
        if (const Range range = parameter.range.intersect(bucket.shard); !range.empty()) {
          at::Tensor indices = entries(blocks_, range, kAlignment);
          const std::int64_t first = (range.begin - parameter.range.begin) / kAlignment;
          at::arange_out(indices, first, first + indices.numel(), 1);
        }
      }
    }
    mark_change();
  }

  [[nodiscard]] at::Tensor read(Range range) const override {
    return download(entries(masters_.defined() ? masters_ : weights_, range)).to(at::kFloat);
  }

  void write(Range range, const at::Tensor& values) override {
    if (masters_.defined()) {
      entries(masters_, range).copy_(values);
    }
    if (weights_.defined()) {
      entries(weights_, range).copy_(offload::rounded_masters(values, bucket_.dtype));
    }
    mark_change();
  }

  void expect(bool /*first*/) override { tier_.recall_gradients(); }

  offload::Fence receive(const at::Tensor& reduced, bool first) override {
    if (first) {
      gradient_.copy_(reduced);
    } else {
      gradient_.add_(reduced);
    }
    return mark_change(); // The current stream is the collective one, which has waited for the last update.
  }

  offload::Fence consume(const at::Tensor& reduced, Update job) override {
    gradient_ = reduced;
    consumed_squares_ = squares_on_device(reduced);
    for (int pass = 0; pass < tier_.options.rule.passes().count; ++pass) {
      measure(pass, job);
    }
    update(std::move(job));
    gradient_.reset();
    return last_change();
  }

  at::Tensor sum_of_squares() override {
    last_change().hold(tier_.rank.device.current());
    return tier_.options.keeps_gradients ? squares_on_device(gradient_) : consumed_squares_;
  }

  [[nodiscard]] at::Tensor read_gradient(Range range) const override { return download(entries(gradient_, range)); }

  void write_gradient(Range range, const at::Tensor& values) override {
    tier_.recall_gradients();
    last_change().await(); // A reduction may still be adding to it, on another stream.
    entries(gradient_, range).copy_(values);
    mark_change();
  }

  /// A rule with scratch may overwrite the gradient that it is given, so it gets a copy.
  [[nodiscard]] bool scales_gradient() const override {
    return gradient_.scalar_type() == at::kFloat && tier_.scratch.empty() && !is_fused();
  }

  [[nodiscard]] at::Tensor read_array(std::size_t array, Range range) const override {
    return download(entries(arrays_.at(array), range, layout_[array].block));
  }

  void write_array(std::size_t array, Range range, const at::Tensor& values) override {
    entries(arrays_.at(array), range, layout_[array].block).copy_(values);
    mark_change();
  }

  [[nodiscard]] const Statistics& statistics() const override { return statistics_; }

  [[nodiscard]] at::Tensor read_statistics(Range range) const override {
    return download(statistics_.memory().slice(0, range.begin, range.end));
  }

  void write_statistics(Range range, const at::Tensor& values) override {
    statistics_.memory().slice(0, range.begin, range.end).copy_(values);
    mark_change();
  }

  void measure(int pass, const Update& update) override {
    TORCH_INTERNAL_ASSERT(!scales_gradient(), "a rule with passes has no scratch");
    const UpdateRule& rule = tier_.options.rule;
    const c10::Stream stream = tier_.rank.device.current();
    const auto span = tier_.rank.timeline.span(offload::Lane::Compute, "measure " + bucket_.name, stream);
    at::Tensor weights;
    if (rule.passes().reads_weights) {
      weights = masters_.defined() ? masters_ : weights_;
      if (!masters_.defined() && bucket_.home->tier() == offload::Tier::Host) {
        weights =
            offload::view_as(tier_.visiting, weights.numel(), bucket_.dtype).copy_(weights, /*non_blocking=*/true);
      }
    }
    statistics_.begin(pass, update.segments);
    for (const Segment& segment : update.segments) {
      for (const Range piece : pieces(segment.range)) {
        rule.measure(pass, run_of(update, segment, piece, weights));
      }
    }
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
    const bool visiting = bucket_.home->tier() == offload::Tier::Host;
    const at::Tensor weights =
        visiting ? offload::view_as(tier_.visiting, bucket_.shard.size(), bucket_.dtype) : weights_;
    if (visiting && (!masters_.defined() || is_fused())) {
      weights.copy_(weights_, /*non_blocking=*/true);
    }
    if (scales_gradient() && update.gradient_factor != 1) {
      gradient_.mul_(update.gradient_factor);
    }
    const bool rounds = masters_.defined() && weights.defined();
    for (const Segment& segment : update.segments) {
      for (const Range piece : pieces(segment.range)) {
        TensorRun run = run_of(update, segment, piece, masters_.defined() ? masters_ : weights);
        run.rounded = rounds && is_fused() ? entries(weights, piece) : at::Tensor();
        tier_.options.rule.step(run);
      }
    }
    if (rounds && !is_fused()) {
      for (const Range piece : pieces(bucket_.shard)) {
        offload::round_masters(entries(weights, piece), entries(masters_, piece),
                               tier_.widened.narrow(0, 0, piece.size()));
      }
    }
    if (visiting) {
      weights_.copy_(weights, /*non_blocking=*/true);
    }
    tier_.updated[bucket_.id] = update.change->done = mark_change();
  }

 private:
  [[nodiscard]] bool is_fused() const { return tier_.options.rule.is_fused(); }

  [[nodiscard]] at::Tensor entries(const at::Tensor& array, Range range, std::int64_t block = 1) const {
    return array.narrow(0, (range.begin - bucket_.shard.begin) / block, (range.size() + block - 1) / block);
  }

  /// Cuts a range, and the padding that follows it, into whole blocks.
  [[nodiscard]] std::vector<Range> pieces(Range range) const {
    const std::int64_t end = offload::round_up(range.end, kAlignment);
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

  [[nodiscard]] offload::Fence last_change() const {
    const std::scoped_lock lock(mutex_);
    return changed_;
  }

  [[nodiscard]] at::Tensor download(const at::Tensor& source) const {
    const c10::StreamGuard on_stream(tier_.reading);
    last_change().await(); // The host waits, since the source may be its memory.
    return source.to(at::kCPU, source.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  }

  [[nodiscard]] TensorRun run_of(const Update& update, const Segment& segment, Range piece,
                                 const at::Tensor& weights) const {
    const double factor = update.gradient_factor;
    TensorRun run{.options = segment.options,
                  .step = segment.step,
                  .weights = weights.defined() ? entries(weights, piece) : weights,
                  .gradient = entries(gradient_, piece),
                  .numbers = update.numbers,
                  .next_numbers = update.next_numbers};
    statistics_.attach(run, segment.parameter, piece);
    if (is_fused()) {
      run.gradient_factor = factor;
    } else if (!scales_gradient()) {
      run.gradient = tier_.widened.narrow(0, 0, piece.size()).copy_(run.gradient);
      run.gradient = factor == 1 ? run.gradient : run.gradient.mul_(factor);
    }
    for (std::size_t array = 0; array < arrays_.size(); ++array) {
      run.arrays.push_back(entries(arrays_[array], piece, layout_[array].block));
    }
    if (blocks_.defined()) {
      run.block_indices = entries(blocks_, piece, kAlignment);
    }
    for (const at::Tensor& buffer : tier_.scratch) {
      run.scratch.push_back(buffer.narrow(0, 0, piece.size()));
    }
    return run;
  }

  DeviceTier& tier_;
  Bucket& bucket_;
  /// The shard in the bucket's home. It is undefined where the masters are all there is.
  at::Tensor weights_;
  std::vector<StateArray> layout_;
  Statistics statistics_;
  std::vector<at::Tensor> arrays_;
  /// Where no gradients are kept, this is defined only during consume(), which leaves their sum of squares.
  at::Tensor gradient_;
  at::Tensor consumed_squares_;
  /// The masters are undefined where the weights are all there is.
  at::Tensor masters_;
  /// See TensorRun::block_indices.
  at::Tensor blocks_;
  mutable std::mutex mutex_;
  offload::Fence changed_;
};

std::unique_ptr<OptimizerState> DeviceTier::make_state(Bucket& bucket) {
  const bool widens = bucket.dtype != at::kFloat || options.rule.scratch_count(bucket.dtype) > 0;
  if (widens && !options.rule.is_fused() && !widened.defined()) {
    widened = rank.memory.on_device(Purpose::TransferBuffers, piece, at::kFloat);
  }
  while (scratch.size() < options.rule.scratch_count(bucket.dtype)) {
    scratch.push_back(rank.memory.on_device(Purpose::TransferBuffers, piece, at::kFloat));
  }
  if (bucket.home->tier() == offload::Tier::Host && !visiting.defined()) {
    visiting = rank.memory.on_device(Purpose::TransferBuffers, options.largest_shard_bytes, at::kByte);
  }
  return std::make_unique<DeviceState>(*this, bucket);
}

} // namespace

// One fp32 sum over a whole bucket would lose percents, so short rows are summed in fp32 and the rows in double.
at::Tensor squares_on_device(const at::Tensor& gradient) {
  const at::Tensor rows = gradient.view({-1, kAlignment});
  return at::linalg_vector_norm(rows, 2, at::IntArrayRef{1}, false, at::kFloat).to(at::kDouble).square_().sum();
}

std::unique_ptr<StateTier> device_tier(const RankContext& rank, const StateOptions& options, Pager& pager) {
  return std::make_unique<DeviceTier>(rank, options, pager);
}

} // namespace dt::runtime
