#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/StreamGuard.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <utility>

#include "base/team.h"
#include "offload/element.h"
#include "offload/kernels/host_kernels.h"
#include "runtime/optim/state_store.h"
#include "runtime/optim/update_stream.h"

namespace dt::runtime {
namespace {

using offload::Pinned;
using Use = StateStore::Use;

/// A rule without a fused kernel takes this many elements at a time, which stay in the caches between its operators.
constexpr std::int64_t kHostPiece = std::int64_t{1} << 19;
/// This many of the largest buckets' gradients can always wait for the worker.
constexpr std::int64_t kLeastQueued = 4;

offload::Element element_of(const at::Tensor& tensor) {
  return offload::element_of(tensor.scalar_type());
}

void* address(const at::Tensor& array, std::int64_t index) {
  return static_cast<char*>(array.data_ptr()) + (index * array.element_size());
}

/// The entries for `part`, of an array that has those for `whole`.
at::Tensor entries(const at::Tensor& array, Range whole, Range part, std::int64_t block) {
  return array.narrow(0, (part.begin - whole.begin) / block, (part.size() + block - 1) / block);
}

class HostTier final : public StateTier {
 public:
  HostTier(const RankContext& owner, const StateOptions& settings, StoreMaker maker, bool joins_team)
      : rank(owner),
        options(settings),
        make_store(std::move(maker)),
        on_team(joins_team),
        kernels(on_team ? offload::HostKernels(for_each_on_team) : offload::HostKernels(at::get_num_threads())) {
    if (options.accumulates || !options.keeps_gradients) {
      reserve_landings();
    }
    if (!options.streamed.empty()) {
      stream.emplace(rank, options);
    }
  }

  std::unique_ptr<OptimizerState> make_state(Bucket& bucket) override;

  offload::HostWorker::Job post(std::function<void()> work) const {
    if (!on_team) {
      return rank.worker.post(std::move(work));
    }
    work();
    return 0;
  }

  void reserve_landings() {
    if (!landings) {
      const std::int64_t bytes = std::max(kLeastQueued * options.largest_shard_bytes,
                                          std::min(options.gradient_queue, options.total_shard_bytes));
      landings.emplace(rank.memory.on_host(Purpose::TransferBuffers, bytes, at::kByte, Pinned::Yes));
    }
  }

  void reserve_scratch() {
    const std::size_t count = options.rule.has_host_kernel() ? 0 : 2 + options.rule.scratch_count(at::kFloat);
    while (scratch.size() < count) {
      scratch.push_back(rank.memory.on_host(Purpose::TransferBuffers, std::min(kHostPiece, options.largest_shard),
                                            at::kFloat, Pinned::No));
    }
  }

  /// Waits until there is room for this gradient. The job that last reads it there then releases it.
  at::Tensor landing_for(const at::Tensor& gradient) {
    const auto [bytes, readers] = landings->take(static_cast<std::int64_t>(gradient.nbytes()));
    for (const offload::HostWorker::Job reader : readers) {
      rank.worker.finish(reader);
    }
    return bytes.view(gradient.scalar_type());
  }

  RankContext rank;
  StateOptions options;
  StoreMaker make_store;
  /// The training thread does the worker's jobs itself, with LibTorch's threads.
  bool on_team;
  offload::HostKernels kernels; // The worker calls them, or another thread while the worker is idle.
  /// These hold a piece each, in fp32: the masters, the gradient, and what the rule asks for.
  std::vector<at::Tensor> scratch;
  /// Gradients wait for the worker in this pinned memory.
  std::optional<Ring<offload::HostWorker::Job>> landings;
  std::optional<UpdateStream> stream;
};

class HostState final : public OptimizerState {
 public:
  HostState(HostTier& tier, Bucket& bucket)
      : tier_(tier),
        bucket_(bucket),
        weights_(tier.options.stores_weights ? at::Tensor() : bucket.home->memory()),
        has_rest_(tier.options.rule.keeps_masters(bucket.dtype)),
        is_streamed_(tier.options.streams(bucket)),
        rule_arrays_(tier.options.rule.arrays().size()),
        layout_(stored_arrays(bucket, tier.options)),
        statistics_(tier.options.rule, bucket, [&](std::int64_t count) {
          return tier.rank.memory.on_host(Purpose::OptimizerState, count, at::kFloat, Pinned::No);
        }) {
    const at::ScalarType gradient_type = tier.options.accumulates ? at::kFloat : bucket.dtype;
    if (tier.options.keeps_gradients) {
      gradient_ = tier.rank.memory.on_host(Purpose::Gradients, bucket.shard.size(), gradient_type,
                                           gradient_type == bucket.dtype || is_streamed_ ? Pinned::IfRoom : Pinned::No);
    }
    store_ = tier.make_store(bucket, layout_);
  }

  [[nodiscard]] at::Tensor read(Range range) const override {
    at::Tensor values = at::empty({range.size()}, at::kFloat);
    visit(range, Use::Read, master_arrays(), [&](const StateWindow& window, Range part) {
      offload::load_masters(masters(window, part), values.data_ptr<float>() + (part.begin - range.begin));
    });
    return values;
  }

  void write(Range range, const at::Tensor& values) override {
    visit(range, Use::Change, master_arrays(), [&](const StateWindow& window, Range part) {
      offload::store_masters(masters(window, part), values.const_data_ptr<float>() + (part.begin - range.begin));
    });
  }

  void expect(bool first) override {
    const bool pageable = tier_.rank.memory.is_short_of_pins();
    if (!first || pageable) {
      tier_.reserve_landings();
    }
    lands_always_ = pageable;
  }

  [[nodiscard]] at::Tensor first_gradient_place() const override {
    return gradient_.scalar_type() == bucket_.dtype ? gradient_ : at::Tensor();
  }

  offload::Fence receive(const at::Tensor& reduced, bool first) override {
    const bool direct = first && !lands_always_ && reduced.scalar_type() == gradient_.scalar_type();
    offload::Fence reusable = bring_home(reduced, direct ? gradient_ : tier_.landing_for(reduced), first);
    if (!direct) {
      tier_.landings->release(last_addition_);
    }
    return reusable;
  }

  offload::Fence consume(const at::Tensor& reduced, Update job) override {
    if (is_streamed_) {
      consumed_squares_ = squares_on_device(reduced);
      stream(job, reduced);
      return offload::Fence(tier_.rank.device.current());
    }
    gradient_ = tier_.landing_for(reduced);
    offload::Fence reusable = bring_home(reduced, gradient_, /*first=*/true);
    for (int pass = 0; pass < tier_.options.rule.passes().count; ++pass) {
      measure(pass, job);
    }
    update(std::move(job));
    tier_.landings->release(tier_.rank.worker.last_posted());
    return reusable;
  }

  [[nodiscard]] bool is_streamed() const override { return is_streamed_; }

  at::Tensor sum_of_squares() override {
    if (consumed_squares_.defined()) {
      return consumed_squares_;
    }
    tier_.rank.worker.finish_all();
    if (sum_is_stale_.exchange(false)) {
      sum_of_squares_ = tier_.kernels.sum_of_squares(gradient_.data_ptr(), element_of(gradient_), gradient_.numel());
    }
    return at::scalar_tensor(sum_of_squares_, at::kDouble);
  }

  [[nodiscard]] at::Tensor read_gradient(Range range) const override {
    tier_.rank.worker.finish(last_addition_);
    return entries(gradient_, bucket_.shard, range, 1).clone();
  }

  void write_gradient(Range range, const at::Tensor& values) override {
    await_stream();
    tier_.rank.memory.access([&] {
      entries(gradient_, bucket_.shard, range, 1).copy_(values);
      sum_is_stale_ = true;
    });
  }

  [[nodiscard]] at::Tensor read_array(std::size_t array, Range range) const override {
    const std::int64_t block = layout_.at(array).block;
    at::Tensor values = at::empty({(range.size() + block - 1) / block}, layout_[array].dtype);
    visit(range, Use::Read, 1U << array, [&](const StateWindow& window, Range part) {
      entries(values, range, part, block).copy_(entries(window.arrays[array], window.range, part, block));
    });
    return values;
  }

  void write_array(std::size_t array, Range range, const at::Tensor& values) override {
    const std::int64_t block = layout_.at(array).block;
    visit(range, Use::Change, 1U << array, [&](const StateWindow& window, Range part) {
      entries(window.arrays[array], window.range, part, block).copy_(entries(values, range, part, block));
    });
  }

  [[nodiscard]] const Statistics& statistics() const override { return statistics_; }

  [[nodiscard]] at::Tensor read_statistics(Range range) const override {
    at::Tensor values = at::empty({range.size()}, at::kFloat);
    tier_.rank.memory.access([&] { values.copy_(statistics_.memory().slice(0, range.begin, range.end)); });
    return values;
  }

  void write_statistics(Range range, const at::Tensor& values) override {
    tier_.rank.memory.access([&] { statistics_.memory().slice(0, range.begin, range.end).copy_(values); });
  }

  void measure(int pass, const Update& update) override {
    const Passes passes = tier_.options.rule.passes();
    const std::uint32_t wanted = passes.reads_arrays | (passes.reads_weights ? master_arrays() : 0);
    tier_.reserve_scratch();
    if (wanted != 0) {
      store_->expect_visit(wanted);
    }
    tier_.post([this, pass, update, passes, wanted] {
      const auto look = [&](const StateWindow& window) {
        const auto working = work("measure ", window.range.size() * offload::kHostUpdateBytes);
        tier_.rank.memory.access([&] {
          for_each_piece(window, update, [&](const TensorRun& run, Range piece) {
            if (passes.reads_weights) {
              offload::load_masters(masters(window, piece), run.weights.data_ptr<float>());
            }
            tier_.options.rule.measure(pass, run);
          });
        });
      };
      tier_.rank.memory.access([&] { statistics_.begin(pass, update.segments); });
      if (wanted != 0) {
        store_->visit(bucket_.shard, Use::Measure, look, wanted);
      } else {
        look({bucket_.shard, std::vector<at::Tensor>(layout_.size())});
      }
    });
  }

  void update(Update update) override {
    if (is_streamed_) {
      stream(update, gradient_);
      return;
    }
    tier_.reserve_scratch();
    store_->expect_visit(~0U);
    tier_.post([this, job = std::move(update)] {
      for (const offload::Fence& reader : job.readers) {
        reader.await();
      }
      if (job.saved.valid()) {
        job.saved.wait();
      }
      const auto pass = [&](const StateWindow& window) {
        const std::int64_t weight_size = weights_.defined() ? weights_.element_size() : 0;
        std::size_t bytes = window.range.size() * (gradient_.element_size() + (2 * weight_size));
        for (const at::Tensor& array : window.arrays) {
          bytes += 2 * array.nbytes();
        }
        // Smaller state is no faster to update, since decoding and rounding it take what its traffic saves.
        const auto working =
            work("update ", std::max<std::size_t>(bytes, window.range.size() * offload::kHostUpdateBytes));
        tier_.rank.memory.access([&] { step(window, job); });
      };
      store_->visit(bucket_.shard, Use::Update, pass, ~0U);
      job.change->done_at = tier_.rank.device.clock().now();
    });
  }

 private:
  /// Downloads a gradient to `target`, and has the worker add it to the sum unless it lands there. Returns the point
  /// after which `reduced` may be reused.
  offload::Fence bring_home(const at::Tensor& reduced, const at::Tensor& target, bool first) {
    const RankContext& rank = tier_.rank;
    c10::StreamGuard on_stream(rank.device.collective());
    const bool parks = tier_.stream && tier_.stream->can_park(reduced);
    const at::Tensor source = parks ? tier_.stream->park(reduced) : reduced;
    const offload::Fence ready(rank.device.collective());
    ready.hold(rank.device.download());
    on_stream.reset_stream(rank.device.download());
    auto span = rank.timeline.span(offload::Lane::Download, bucket_.name, rank.device.download());
    if (!target.is_same(source)) {
      target.copy_(source, /*non_blocking=*/true);
    }
    span.reset();
    const offload::Fence downloaded(rank.device.download());
    if (parks) {
      tier_.stream->unpark(downloaded);
    }

    last_addition_ = tier_.post([this, downloaded, target, direct = target.is_same(gradient_), first] {
      downloaded.await();
      const auto working = work("gradient ", target.nbytes() + (direct ? 0 : 2 * gradient_.nbytes()));
      tier_.rank.memory.access([&] {
        offload::HostKernels& kernels = tier_.kernels;
        sum_of_squares_ = direct ? kernels.sum_of_squares(target.data_ptr(), element_of(target), target.numel())
                                 : kernels.accumulate(gradient_.data_ptr(), element_of(gradient_), target.data_ptr(),
                                                      element_of(target), target.numel(), 1, first);
      });
    });
    sum_is_stale_ = false;
    return parks ? ready : downloaded;
  }

  void stream(const Update& update, const at::Tensor& gradient) {
    bucket_.await_saved();
    const auto pass = [&](const StateWindow& window) {
      update.change->done = tier_.stream->update(bucket_, {gradient, weights_, window.arrays, streamed_}, update);
    };
    store_->visit(bucket_.shard, Use::Update, pass, ~0U);
    const std::scoped_lock lock(mutex_);
    streamed_ = update.change->done;
  }

  void await_stream() const {
    std::unique_lock lock(mutex_);
    const offload::Fence streamed = streamed_;
    lock.unlock();
    streamed.await();
  }

  /// Calls `action` with each window and its part of `range`.
  void visit(Range range, Use use, std::uint32_t wanted,
             const std::function<void(const StateWindow&, Range)>& action) const {
    const auto visitor = [&](const StateWindow& window) {
      if (const Range part = range.intersect(window.range); !part.empty()) {
        tier_.rank.memory.access([&] { action(window, part); });
      }
    };
    await_stream();
    store_->visit(range, use, visitor, wanted);
  }

  [[nodiscard]] std::uint32_t master_arrays() const { return (1U << layout_.size()) - (1U << rule_arrays_); }

  /// Accounts for a pass of the worker over that many bytes.
  [[nodiscard]] offload::Timeline::Span work(const char* kind, std::size_t bytes) const {
    auto span = tier_.rank.timeline.span(offload::Lane::HostWorker, kind + bucket_.name);
    tier_.rank.device.clock().spend(static_cast<std::int64_t>(bytes));
    return span;
  }

  [[nodiscard]] offload::MasterWeights masters(const StateWindow& window, Range part) const {
    const std::int64_t index = part.begin - window.range.begin;
    return {.element = offload::element_of(bucket_.dtype),
            .weight = weights_.defined() ? address(weights_, part.begin - bucket_.shard.begin)
                                         : address(window.arrays.back(), index),
            .rest = has_rest_ ? address(window.arrays[rule_arrays_], index) : nullptr,
            .count = part.size()};
  }

  /// Each parameter gets runs of its own, since stochastic rounding counts the elements within it.
  [[nodiscard]] std::vector<HostRun> runs(const StateWindow& window, const Update& update) const {
    std::vector<HostRun> result;
    for (const Segment& segment : update.segments) {
      for (const Parameter& parameter : bucket_.parameters) {
        const Range part = parameter.range.intersect(segment.range).intersect(window.range);
        if (part.empty()) {
          continue;
        }
        result.push_back({.options = segment.options,
                          .step = segment.step,
                          .first = part.begin - parameter.range.begin,
                          .master = masters(window, part),
                          .gradient = address(gradient_, part.begin - bucket_.shard.begin),
                          .gradient_type = gradient_.scalar_type(),
                          .gradient_factor = update.gradient_factor});
        for (std::size_t array = 0; array < rule_arrays_; ++array) {
          result.back().arrays.push_back(
              address(window.arrays[array], (part.begin - window.range.begin) / layout_[array].block));
        }
      }
    }
    return result;
  }

  /// Calls `action` with runs of one parameter each, and their ranges. It is for the action to load their weights.
  void for_each_piece(const StateWindow& window, const Update& update,
                      const std::function<void(const TensorRun&, Range)>& action) const {
    for (const Segment& segment : update.segments) {
      for (std::size_t index = segment.parameter; index < bucket_.parameters.size(); ++index) {
        const Range part = bucket_.parameters[index].range.intersect(segment.range).intersect(window.range);
        for (std::int64_t begin = part.begin; begin < part.end; begin += kHostPiece) {
          const Range piece{begin, std::min(begin + kHostPiece, offload::round_up(part.end, offload::kAlignment))};
          action(run_of(window, update, segment, index, piece), piece);
        }
      }
    }
  }

  [[nodiscard]] TensorRun run_of(const StateWindow& window, const Update& update, const Segment& segment,
                                 std::size_t parameter, Range piece) const {
    const auto scratch = [&](std::size_t index) { return tier_.scratch[index].narrow(0, 0, piece.size()); };
    TensorRun run{.options = segment.options,
                  .step = segment.step,
                  .weights = scratch(0),
                  .gradient = scratch(1).copy_(entries(gradient_, bucket_.shard, piece, 1)),
                  .numbers = update.numbers,
                  .next_numbers = update.next_numbers};
    if (update.gradient_factor != 1) {
      run.gradient.mul_(update.gradient_factor);
    }
    for (std::size_t array = 0; array < rule_arrays_; ++array) {
      const at::Tensor& stored = window.arrays[array];
      run.arrays.push_back(stored.defined() ? entries(stored, window.range, piece, layout_[array].block) : stored);
      if (layout_[array].block > 1) {
        const Range own = piece.within(bucket_.parameters[parameter].range);
        run.block_indices = at::arange(own.begin / offload::kAlignment, own.end / offload::kAlignment, at::kInt);
      }
    }
    for (std::size_t index = 2; index < tier_.scratch.size(); ++index) {
      run.scratch.push_back(scratch(index));
    }
    statistics_.attach(run, parameter, piece);
    return run;
  }

  void step(const StateWindow& window, const Update& update) const {
    const UpdateRule& rule = tier_.options.rule;
    if (rule.has_host_kernel()) {
      rule.step_on_host(tier_.kernels, runs(window, update));
      return;
    }
    for_each_piece(window, update, [&](TensorRun run, Range piece) {
      if (!has_rest_ && bucket_.dtype != at::kFloat) { // The rule rounds weights that have no masters.
        run.weights = weights_.defined() ? entries(weights_, bucket_.shard, piece, 1)
                                         : entries(window.arrays.back(), window.range, piece, 1);
        rule.step(run);
        return;
      }
      offload::load_masters(masters(window, piece), run.weights.data_ptr<float>());
      rule.step(run);
      offload::store_masters(masters(window, piece), run.weights.const_data_ptr<float>());
    });
  }

  HostTier& tier_;
  Bucket& bucket_;
  /// The shard in the bucket's home. It is undefined if the weights are the store's last array.
  at::Tensor weights_;
  bool has_rest_;
  bool is_streamed_;
  /// How many of the stored arrays are the rule's.
  std::size_t rule_arrays_;
  std::vector<StateArray> layout_;
  Statistics statistics_;
  std::unique_ptr<StateStore> store_;
  /// Where no gradients are kept, this is the landing that the last one came to.
  at::Tensor gradient_;
  at::Tensor consumed_squares_;
  mutable std::mutex mutex_;
  /// The last update on the device has reached the host at this point.
  offload::Fence streamed_;
  std::atomic<offload::HostWorker::Job> last_addition_ = 0;
  double sum_of_squares_ = 0;
  std::atomic<bool> sum_is_stale_ = false;
  /// The gradient's own memory is not pinned, so that a download straight into it would hold the host up.
  std::atomic<bool> lands_always_ = false;
};

std::unique_ptr<OptimizerState> HostTier::make_state(Bucket& bucket) {
  return std::make_unique<HostState>(*this, bucket);
}

} // namespace

std::unique_ptr<StateTier> stored_tier(const RankContext& rank, const StateOptions& options, StoreMaker make_store,
                                       bool reads_ahead) {
  // On the CPU the model's threads have all the cores, and each waits at every operator for one that the worker has
  // displaced. But with several ranks, gradients arrive on another thread, and a rule that uses operators must not
  // run under a script's autocast.
  const bool joins_team = rank.device.id().is_cpu() && at::get_num_threads() > 1 && rank.world.size() == 1 &&
                          options.rule.has_host_kernel() && !reads_ahead;
  return std::make_unique<HostTier>(rank, options, std::move(make_store), joins_team);
}

} // namespace dt::runtime
