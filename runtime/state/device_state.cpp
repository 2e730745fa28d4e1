#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/full.h>
#include <ATen/ops/linalg_vector_norm.h>

#include "runtime/state/optimizer_state.h"

namespace dt::runtime {
namespace {

class DeviceTier final : public StateTier {
 public:
  DeviceTier(const Rank& owner, const StateOptions& settings) : rank(owner), options(settings) {}

  std::unique_ptr<OptimizerState> make_state(Bucket& bucket) override;

  Rank rank;
  StateOptions options;
  /// A 16-bit gradient in fp32, and then the bits of the rounding.
  at::Tensor scratch;
  /// Weights whose home is on the host, during their update.
  at::Tensor visiting;
};

class DeviceState final : public OptimizerState {
 public:
  DeviceState(DeviceTier& tier, Bucket& bucket) : tier_(tier), bucket_(bucket) {
    const auto take = [&](const char* name, at::ScalarType dtype) {
      return tier.rank.memory.on_device(name, bucket.share.size(), dtype).zero_();
    };
    gradient_ = take("gradients", tier.options.accumulates ? at::kFloat : bucket.dtype);
    exp_avg_ = take("optimizer state", at::kFloat);
    exp_avg_sq_ = take("optimizer state", at::kFloat);
    if (bucket.dtype != at::kFloat) {
      masters_ = take("optimizer state", at::kFloat);
    }
  }

  [[nodiscard]] at::Tensor read(Range range) const override {
    return bucket_.part(masters_.defined() ? masters_ : bucket_.original(), range)
        .to(at::kCPU, at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  }

  void write(Range range, const at::Tensor& values) override {
    if (masters_.defined()) {
      bucket_.part(masters_, range).copy_(values);
    }
    bucket_.part(bucket_.original(), range).copy_(rounded_masters(values, bucket_.dtype));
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

  [[nodiscard]] std::vector<StateArray> arrays() const override { return {{"exp_avg"}, {"exp_avg_sq"}}; }

  [[nodiscard]] at::Tensor read_array(std::size_t array, Range range) const override {
    return bucket_.part(array == 0 ? exp_avg_ : exp_avg_sq_, range).to(at::kCPU, at::kFloat, false, true);
  }

  void write_array(std::size_t array, Range range, const at::Tensor& values) override {
    bucket_.part(array == 0 ? exp_avg_ : exp_avg_sq_, range).copy_(values);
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
    const std::int64_t numel = bucket_.share.size();
    const bool visiting = bucket_.host.defined();
    const at::Tensor weights = visiting ? offload::view_as(tier_.visiting, numel, bucket_.dtype) : bucket_.device;
    if (masters_.defined()) {
      const at::Tensor scratch = tier_.scratch.narrow(0, 0, numel);
      adamw(masters_, gradient_.scalar_type() == at::kFloat ? gradient_ : scratch.copy_(gradient_), update);
      round_masters(weights, masters_, scratch);
    } else {
      adamw(visiting ? weights.copy_(bucket_.host, /*non_blocking=*/true) : weights, gradient_, update);
    }
    if (visiting) {
      bucket_.host.copy_(weights, /*non_blocking=*/true);
    }
    update.change->done = offload::Fence(stream);
  }

 private:
  void adamw(const at::Tensor& masters, const at::Tensor& gradient, const Update& update) const {
    if (update.gradient_factor != 1) {
      gradient.mul_(update.gradient_factor);
    }
    for (const auto& [range, options, step] : update.segments) {
      at::_fused_adamw_({bucket_.part(masters, range)}, {bucket_.part(gradient, range)},
                        {bucket_.part(exp_avg_, range)}, {bucket_.part(exp_avg_sq_, range)}, {},
                        {at::full({}, step, masters.options())}, options.lr, options.beta1, options.beta2,
                        options.weight_decay, options.eps, /*amsgrad=*/false, /*maximize=*/false);
    }
  }

  DeviceTier& tier_;
  Bucket& bucket_;
  at::Tensor gradient_;
  at::Tensor exp_avg_;
  at::Tensor exp_avg_sq_;
  /// Undefined in fp32, where the weights are the masters.
  at::Tensor masters_;
  offload::Fence received_;
};

std::unique_ptr<OptimizerState> DeviceTier::make_state(Bucket& bucket) {
  if (bucket.dtype != at::kFloat && !scratch.defined()) {
    scratch = rank.memory.on_device("transfer buffers", options.largest_share, at::kFloat);
  }
  if (bucket.host.defined() && !visiting.defined()) {
    visiting = rank.memory.on_device("transfer buffers", options.largest_share_bytes, at::kByte);
  }
  return std::make_unique<DeviceState>(*this, bucket);
}

} // namespace

std::unique_ptr<StateTier> device_tier(const Rank& rank, const StateOptions& options) {
  return std::make_unique<DeviceTier>(rank, options);
}

} // namespace dt::runtime
