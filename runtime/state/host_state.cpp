#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/StreamGuard.h>

#include <array>
#include <utility>

#include "offload/kernels/host_kernels.h"
#include "runtime/state/optimizer_state.h"

namespace dt::runtime {
namespace {

using offload::Pinned;

offload::Element element_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kBFloat16:
      return offload::Element::Bf16;
    case at::kHalf:
      return offload::Element::Fp16;
    default:
      return offload::Element::Fp32;
  }
}

class HostTier final : public StateTier {
 public:
  /// Pinned memory where a gradient waits for the worker to add it.
  struct Landing {
    at::Tensor bytes;
    offload::HostWorker::Job last_reader = 0;
  };

  HostTier(const Rank& owner, const StateOptions& settings)
      : rank(owner), options(settings), kernels(at::get_num_threads()) {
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

  Rank rank;
  StateOptions options;
  offload::HostKernels kernels; // The worker's thread alone calls them.

 private:
  std::array<Landing, 4> landings_;
  std::size_t landings_used_ = 0;
};

class HostState final : public OptimizerState {
 public:
  HostState(HostTier& tier, Bucket& bucket) : tier_(tier), bucket_(bucket) {
    const auto take = [&](const char* name, at::ScalarType dtype, Pinned pinned = Pinned::No) {
      return tier.rank.memory.on_host(name, bucket.share.size(), dtype, pinned);
    };
    const at::ScalarType gradient_type = tier.options.accumulates ? at::kFloat : bucket.dtype;
    gradient_ = take("gradients", gradient_type, gradient_type == bucket.dtype ? Pinned::Yes : Pinned::No);
    exp_avg_ = take("optimizer state", at::kFloat);
    exp_avg_sq_ = take("optimizer state", at::kFloat);
    if (bucket.dtype != at::kFloat) {
      rest_ = take("optimizer state", bucket.dtype == at::kBFloat16 ? at::kShort : at::kFloat);
    }
  }

  [[nodiscard]] at::Tensor read(Range range) const override {
    at::Tensor values = at::empty({range.size()}, at::kFloat);
    offload::load_masters(masters(range), values.data_ptr<float>());
    return values;
  }

  void write(Range range, const at::Tensor& values) override {
    offload::store_masters(masters(range), values.const_data_ptr<float>());
  }

  void expect(bool first) override {
    if (!first) {
      tier_.reserve_landings();
    }
  }

  offload::Fence receive(const at::Tensor& reduced, bool first) override {
    const Rank& rank = tier_.rank;
    const bool direct = first && reduced.scalar_type() == gradient_.scalar_type();
    HostTier::Landing* landing = direct ? nullptr : &tier_.next_landing();
    const at::Tensor target =
        direct ? gradient_ : offload::view_as(landing->bytes, reduced.numel(), reduced.scalar_type());

    offload::Fence(rank.device.collective()).hold(rank.device.download());
    const c10::StreamGuard on_stream(rank.device.download());
    auto span = rank.timeline.span(offload::Lane::Download, bucket_.name, rank.device.download());
    target.copy_(reduced, /*non_blocking=*/true);
    span.reset();
    offload::Fence downloaded(rank.device.download());

    const auto job = rank.worker.post([this, downloaded, target, direct, first] {
      downloaded.await();
      const auto working = work("gradient ", target.nbytes() + (direct ? 0 : 2 * gradient_.nbytes()));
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

  [[nodiscard]] std::vector<StateArray> arrays() const override { return {{"exp_avg"}, {"exp_avg_sq"}}; }

  [[nodiscard]] at::Tensor read_array(std::size_t array, Range range) const override {
    return bucket_.part(array == 0 ? exp_avg_ : exp_avg_sq_, range).to(at::kCPU, at::kFloat, false, true);
  }

  void write_array(std::size_t array, Range range, const at::Tensor& values) override {
    bucket_.part(array == 0 ? exp_avg_ : exp_avg_sq_, range).copy_(values);
  }

  void update(Update update) override {
    std::vector<offload::AdamWRun> runs;
    runs.reserve(update.segments.size());
    for (const auto& [range, options, step] : update.segments) {
      runs.push_back({.master = masters(range),
                      .exp_avg = bucket_.part(exp_avg_, range).data_ptr<float>(),
                      .exp_avg_sq = bucket_.part(exp_avg_sq_, range).data_ptr<float>(),
                      .gradient = bucket_.part(gradient_, range).data_ptr(),
                      .gradient_element = element_of(gradient_),
                      .gradient_factor = update.gradient_factor,
                      .lr = options.lr,
                      .beta1 = options.beta1,
                      .beta2 = options.beta2,
                      .eps = options.eps,
                      .weight_decay = options.weight_decay,
                      .step = step});
    }
    tier_.rank.worker.post([this, runs = std::move(runs), update = std::move(update)] {
      for (const offload::Fence& reader : update.readers) {
        reader.await();
      }
      if (update.saved.valid()) {
        update.saved.wait();
      }
      const std::size_t state =
          bucket_.host.nbytes() + (rest_.defined() ? rest_.nbytes() : 0) + (2 * exp_avg_.nbytes());
      const auto working = work("update ", (2 * state) + gradient_.nbytes());
      tier_.kernels.adamw(runs);
      update.change->done_at = tier_.rank.device.clock().now();
    });
  }

 private:
  /// Accounts for a pass of the worker over that many bytes.
  [[nodiscard]] offload::Timeline::Span work(const char* kind, std::size_t bytes) const {
    auto span = tier_.rank.timeline.span(offload::Lane::HostWorker, kind + bucket_.name);
    tier_.rank.device.clock().spend(static_cast<std::int64_t>(bytes));
    return span;
  }

  [[nodiscard]] offload::MasterWeights masters(Range range) const {
    return {.element = element_of(bucket_.host),
            .weight = bucket_.part(bucket_.host, range).data_ptr(),
            .rest = rest_.defined() ? bucket_.part(rest_, range).data_ptr() : nullptr,
            .count = range.size()};
  }

  HostTier& tier_;
  Bucket& bucket_;
  at::Tensor gradient_;
  at::Tensor exp_avg_;
  at::Tensor exp_avg_sq_;
  at::Tensor rest_;
  double sum_of_squares_ = 0;
};

std::unique_ptr<OptimizerState> HostTier::make_state(Bucket& bucket) {
  return std::make_unique<HostState>(*this, bucket);
}

} // namespace

std::unique_ptr<StateTier> host_tier(const Rank& rank, const StateOptions& options) {
  return std::make_unique<HostTier>(rank, options);
}

} // namespace dt::runtime
