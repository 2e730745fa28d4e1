#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/StreamGuard.h>

#include <array>
#include <utility>

#include "offload/element.h"
#include "offload/kernels/host_kernels.h"
#include "offload/kernels/moment_codes.h"
#include "runtime/optim/state_store.h"

namespace dt::runtime {
namespace {

using offload::Pinned;
using offload::codes::kBlock;
using Use = StateStore::Use;

offload::Element element_of(const at::Tensor& tensor) {
  return offload::element_of(tensor.scalar_type());
}

template <typename T = void>
T* address(const at::Tensor& array, std::int64_t index) {
  void* element = static_cast<char*>(array.data_ptr()) + (index * array.element_size());
  return static_cast<T*>(element);
}

/// The entries for `part`, of an array that has those for `whole`.
at::Tensor entries(const at::Tensor& array, Range whole, Range part, std::int64_t block) {
  return array.narrow(0, (part.begin - whole.begin) / block, (part.size() + block - 1) / block);
}

/// See StoreMaker.
std::vector<StateArray> stored_arrays(const Bucket& bucket, StateType type) {
  std::vector<StateArray> arrays = moment_arrays(type);
  if (keeps_masters(type, bucket.dtype)) {
    arrays.push_back({"rest", bucket.dtype == at::kBFloat16 ? at::kShort : at::kFloat});
  }
  if (!bucket.host.defined()) {
    arrays.push_back({"weights", bucket.dtype});
  }
  return arrays;
}

class MemoryStore final : public StateStore {
 public:
  MemoryStore(const RankContext& rank, const Bucket& bucket, const std::vector<StateArray>& arrays)
      : whole_{.range = bucket.share} {
    for (const StateArray& array : arrays) {
      whole_.arrays.push_back(
          rank.memory.on_host("optimizer state", bucket.share.size() / array.block, array.dtype, Pinned::No));
    }
  }

  void visit(Range /*range*/, Use /*use*/, const Visitor& visitor, std::uint32_t /*wanted*/) override {
    visitor(whole_);
  }

 private:
  StateWindow whole_;
};

class HostTier final : public StateTier {
 public:
  /// Pinned memory where a gradient waits for the worker to add it.
  struct Landing {
    at::Tensor bytes;
    offload::HostWorker::Job last_reader = 0;
  };

  HostTier(const RankContext& owner, const StateOptions& settings, StoreMaker maker)
      : rank(owner), options(settings), make_store(std::move(maker)), kernels(at::get_num_threads()) {
    if (options.accumulates) {
      reserve_landings();
    }
  }

  std::unique_ptr<OptimizerState> make_state(Bucket& bucket) override;

  void reserve_landings() {
    for (Landing& landing : landings_) {
      if (!landing.bytes.defined()) {
        landing.bytes = rank.memory.on_host("transfer buffers", options.largest_share_bytes, at::kByte, Pinned::Yes);
      }
    }
  }

  Landing& next_landing() {
    Landing& landing = landings_.at(landings_used_++ % landings_.size());
    rank.worker.finish(landing.last_reader);
    return landing;
  }

  RankContext rank;
  StateOptions options;
  StoreMaker make_store;
  offload::HostKernels kernels; // The worker's thread alone calls them.

 private:
  std::array<Landing, 4> landings_;
  std::size_t landings_used_ = 0;
};

class HostState final : public OptimizerState {
 public:
  HostState(HostTier& tier, Bucket& bucket)
      : tier_(tier),
        bucket_(bucket),
        has_rest_(keeps_masters(tier.options.type, bucket.dtype)),
        moments_(moment_arrays(tier.options.type).size()),
        layout_(stored_arrays(bucket, tier.options.type)) {
    const at::ScalarType gradient_type = tier.options.accumulates ? at::kFloat : bucket.dtype;
    gradient_ = tier.rank.memory.on_host("gradients", bucket.share.size(), gradient_type,
                                         gradient_type == bucket.dtype ? Pinned::Yes : Pinned::No);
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
    if (!first) {
      tier_.reserve_landings();
    }
  }

  [[nodiscard]] at::Tensor first_gradient_place() const override {
    return gradient_.scalar_type() == bucket_.dtype ? gradient_ : at::Tensor();
  }

  offload::Fence receive(const at::Tensor& reduced, bool first) override {
    const RankContext& rank = tier_.rank;
    const bool direct = first && reduced.scalar_type() == gradient_.scalar_type();
    HostTier::Landing* landing = direct ? nullptr : &tier_.next_landing();
    const at::Tensor target =
        direct ? gradient_ : offload::view_as(landing->bytes, reduced.numel(), reduced.scalar_type());

    offload::Fence(rank.device.collective()).hold(rank.device.download());
    const c10::StreamGuard on_stream(rank.device.download());
    auto span = rank.timeline.span(offload::Lane::Download, bucket_.name, rank.device.download());
    if (!target.is_same(reduced)) {
      target.copy_(reduced, /*non_blocking=*/true);
    }
    span.reset();
    offload::Fence downloaded(rank.device.download());

    const auto job = rank.worker.post([this, downloaded, target, direct, first] {
      downloaded.await();
      const auto working = work("gradient ", target.nbytes() + (direct ? 0 : 2 * gradient_.nbytes()));
      if (hollow()) {
        return;
      }
      offload::HostKernels& kernels = tier_.kernels;
      sum_of_squares_ = direct ? kernels.sum_of_squares(target.data_ptr(), element_of(target), target.numel())
                               : kernels.accumulate(gradient_.data_ptr(), element_of(gradient_), target.data_ptr(),
                                                    element_of(target), target.numel(), 1, first);
    });
    if (landing != nullptr) {
      landing->last_reader = job;
    }
    return downloaded;
  }

  at::Tensor sum_of_squares() override {
    tier_.rank.worker.finish_all();
    return at::scalar_tensor(sum_of_squares_, at::kDouble);
  }

  [[nodiscard]] std::vector<StateArray> arrays() const override { return moment_arrays(tier_.options.type); }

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

  void update(Update update) override {
    store_->expect_update();
    tier_.rank.worker.post([this, job = std::move(update)] {
      for (const offload::Fence& reader : job.readers) {
        reader.await();
      }
      if (job.saved.valid()) {
        job.saved.wait();
      }
      const auto pass = [&](const StateWindow& window) {
        const std::int64_t weight_size = bucket_.host.defined() ? bucket_.host.element_size() : 0;
        std::size_t bytes = window.range.size() * (gradient_.element_size() + (2 * weight_size));
        for (const at::Tensor& array : window.arrays) {
          bytes += 2 * array.nbytes();
        }
        // Smaller state is no faster to update, since decoding and rounding it take what its traffic saves.
        const auto working =
            work("update ", std::max<std::size_t>(bytes, window.range.size() * offload::kHostUpdateBytes));
        if (!hollow()) {
          tier_.kernels.adamw(runs(window, job));
        }
      };
      store_->visit(bucket_.share, Use::Update, pass, ~0U);
      job.change->done_at = tier_.rank.device.clock().now();
    });
  }

 private:
  [[nodiscard]] bool hollow() const { return tier_.rank.device.backend().hollow; }

  /// Calls `action` with each window and its part of `range`, unless there are no values.
  void visit(Range range, Use use, std::uint32_t wanted,
             const std::function<void(const StateWindow&, Range)>& action) const {
    const auto visitor = [&](const StateWindow& window) {
      if (const Range part = range.intersect(window.range); !part.empty() && !hollow()) {
        action(window, part);
      }
    };
    store_->visit(range, use, visitor, wanted);
  }

  [[nodiscard]] std::uint32_t master_arrays() const { return (1U << layout_.size()) - (1U << moments_); }

  /// Accounts for a pass of the worker over that many bytes.
  [[nodiscard]] offload::Timeline::Span work(const char* kind, std::size_t bytes) const {
    auto span = tier_.rank.timeline.span(offload::Lane::HostWorker, kind + bucket_.name);
    tier_.rank.device.clock().spend(static_cast<std::int64_t>(bytes));
    return span;
  }

  [[nodiscard]] offload::MasterWeights masters(const StateWindow& window, Range part) const {
    const std::int64_t index = part.begin - window.range.begin;
    return {.element = offload::element_of(bucket_.dtype),
            .weight = bucket_.host.defined() ? address(bucket_.host, part.begin - bucket_.share.begin)
                                             : address(window.arrays.back(), index),
            .rest = has_rest_ ? address(window.arrays[moments_], index) : nullptr,
            .count = part.size()};
  }

  /// One for each parameter, since rounding counts within it.
  [[nodiscard]] std::vector<offload::AdamWRun> runs(const StateWindow& window, const Update& update) const {
    std::vector<offload::AdamWRun> result;
    for (const auto& [range, options, step] : update.segments) {
      for (const Parameter& parameter : bucket_.parameters) {
        const Range part = parameter.range.intersect(range).intersect(window.range);
        if (part.empty()) {
          continue;
        }
        offload::AdamWRun run{.master = masters(window, part),
                              .gradient = address(gradient_, part.begin - bucket_.share.begin),
                              .gradient_element = element_of(gradient_),
                              .gradient_factor = update.gradient_factor,
                              .lr = options.lr,
                              .beta1 = options.beta1,
                              .beta2 = options.beta2,
                              .eps = options.eps,
                              .weight_decay = options.weight_decay,
                              .step = step};
        const std::int64_t index = part.begin - window.range.begin;
        if (tier_.options.type == StateType::Fp32) {
          run.exp_avg = address<float>(window.arrays[0], index);
          run.exp_avg_sq = address<float>(window.arrays[1], index);
        } else {
          run.master.count = (part.size() + kBlock - 1) / kBlock * kBlock; // The padding is zeros, and stays so.
          run.coded = {.exp_avg = address<std::int8_t>(window.arrays[0], index),
                       .exp_avg_sq = address<std::uint8_t>(window.arrays[1], index),
                       .exp_avg_scale = address<float>(window.arrays[2], index / kBlock),
                       .exp_avg_sq_scale = address<float>(window.arrays[3], index / kBlock),
                       .first = part.begin - parameter.range.begin};
        }
        result.push_back(run);
      }
    }
    return result;
  }

  HostTier& tier_;
  Bucket& bucket_;
  bool has_rest_;
  /// How many of the stored arrays are the moments'.
  std::size_t moments_;
  std::vector<StateArray> layout_;
  std::unique_ptr<StateStore> store_;
  at::Tensor gradient_;
  double sum_of_squares_ = 0;
};

std::unique_ptr<OptimizerState> HostTier::make_state(Bucket& bucket) {
  return std::make_unique<HostState>(*this, bucket);
}

} // namespace

std::unique_ptr<StateTier> stored_tier(const RankContext& rank, const StateOptions& options, StoreMaker make_store) {
  return std::make_unique<HostTier>(rank, options, std::move(make_store));
}

std::unique_ptr<StateTier> host_tier(const RankContext& rank, const StateOptions& options) {
  return stored_tier(rank, options, [rank](const Bucket& bucket, const std::vector<StateArray>& arrays) {
    return std::make_unique<MemoryStore>(rank, bucket, arrays);
  });
}

} // namespace dt::runtime
