#include <ATen/ops/bitwise_or.h>
#include <ATen/ops/empty_like.h>

#include <utility>

#include "offload/home.h"

namespace dt::offload {
namespace {

/// Masters are rounded this many at a time, which is enough to outlast the launches of the operators.
constexpr std::int64_t kRoundedAtOnce = std::int64_t{1} << 22;

/// The optimizer's fp32 masters on the device, which are the only copy of the weights. A fetch rounds them, and so
/// crosses no link.
class MastersHome final : public Home {
 public:
  MastersHome(at::Tensor masters, at::Tensor scratch) : masters_(std::move(masters)), scratch_(std::move(scratch)) {}

  void read(Range range, const at::Tensor& into) const override {
    into.copy_(rounded_masters(masters_.narrow(0, range.begin, range.size()), into.scalar_type()));
  }

  [[nodiscard]] Tier tier() const override { return Tier::Device; }
  [[nodiscard]] at::Tensor memory() const override { return masters_; }
  [[nodiscard]] Lane lane() const override { return Lane::Conversion; }

  void fetch(const at::Tensor& into, std::int64_t /*version*/) override {
    for (std::int64_t first = 0; first < into.numel(); first += kRoundedAtOnce) {
      const at::Tensor masters = masters_.slice(0, first, first + kRoundedAtOnce);
      round_masters(into.narrow(0, first, masters.numel()), masters, scratch_.narrow(0, 0, masters.numel()));
    }
  }

 private:
  at::Tensor masters_;
  /// A model's homes share it, since only the conversion stream uses it.
  at::Tensor scratch_;
};

} // namespace

std::shared_ptr<Home> masters_home(const HomeRequest& request) {
  if (!request.from_masters) {
    return nullptr;
  }
  HomeResources& resources = request.resources;
  if (!resources.rounding_scratch.defined()) {
    resources.rounding_scratch = resources.memory.on_device(
        Purpose::TransferBuffers, std::min(resources.largest_rounded, kRoundedAtOnce), at::kFloat);
  }
  return std::make_shared<MastersHome>(
      resources.memory.on_device(Purpose::OptimizerState, request.shard.size(), at::kFloat).zero_(),
      resources.rounding_scratch);
}

void round_masters(const at::Tensor& weights, const at::Tensor& masters, const at::Tensor& scratch) {
  if (weights.scalar_type() != at::kBFloat16) {
    weights.copy_(masters);
    return;
  }
  // Setting the lowest bit moves a tie just past the midpoint and nothing else across it, so that LibTorch's rounding
  // to nearest even becomes rounding with ties away from zero.
  at::Tensor bits = scratch.view(at::kInt);
  at::bitwise_or_out(bits, masters.view(at::kInt), 1);
  weights.copy_(scratch);
}

at::Tensor rounded_masters(const at::Tensor& masters, at::ScalarType dtype) {
  at::Tensor weights = at::empty_like(masters, dtype);
  round_masters(weights, masters, at::empty_like(masters));
  return weights;
}

} // namespace dt::offload
