// Adds a home and an update rule as docs/architecture.md says: a type, a function that offers it, and one line that
// puts the function in its table.

#include <dt/errors.h>
#include <gmock/gmock.h>

#include <atomic>

#include "offload/home.h"
#include "runtime/optim/update_rule.h"
#include "tests/runtime/models.h"

namespace dt::testing {
namespace {

/// Keeps its shard negated, so a weight that bypassed read() or write() would be wrong.
class NegatedHome final : public offload::Home {
 public:
  static inline std::atomic<int> reads = 0;

  explicit NegatedHome(at::Tensor memory) : memory_(std::move(memory)) {}

  void read(offload::Range range, const at::Tensor& into) const override {
    ++reads;
    into.copy_(memory_.slice(0, range.begin, range.end).neg());
  }
  void write(offload::Range range, const at::Tensor& values) override {
    memory_.slice(0, range.begin, range.end).copy_(values.neg());
  }

 private:
  at::Tensor memory_;
};

std::shared_ptr<offload::Home> negated_home(const offload::HomeRequest& request) {
  if (request.purpose != offload::Purpose::FrozenWeights) {
    return nullptr;
  }
  return std::make_shared<NegatedHome>(request.host_memory(request.shard.size()));
}

TEST(Extension, ANewHomeIsPagedAndGathered) {
  std::vector<offload::HomeKind>& kinds = offload::home_kinds();
  kinds.insert(kinds.begin(), negated_home);
  Stack plain;
  for (const Offload place : {Offload::None, Offload::Cpu}) {
    Config config = paging_config();
    config.offload_param_device = place;
    Engine engine(config);
    Stack model;
    engine.manage(model);
    NegatedHome::reads = 0;
    EXPECT_LT(largest_difference(model.forward(model.input()), plain.forward(plain.input())), 1e-5);
    EXPECT_GT(NegatedHome::reads, 1);
    EXPECT_TRUE(flat(model, &engine).equal(flat(plain)));
  }
  kinds.erase(kinds.begin());
}

class MomentumRule final : public runtime::UpdateRule {
 public:
  [[nodiscard]] std::vector<runtime::StateArray> arrays() const override { return {{"momentum_buffer"}}; }
  void step(const runtime::TensorRun& run) const override {
    run.weights.sub_(run.arrays[0].mul_(run.options.beta1).add_(run.gradient), run.options.lr);
  }
};

const runtime::UpdateRule* momentum_rule(const OptimizerOptions& options) {
  static const MomentumRule kRule;
  return options.rule == "momentum" ? &kRule : nullptr;
}

TEST(Extension, ANewUpdateRuleRunsOnTheHostAndOnTheDevice) {
  constexpr int kSteps = 3;
  const OptimizerOptions options{.lr = 0.1, .beta1 = 0.8, .rule = "momentum"};
  Stack plain;
  std::vector<at::Tensor> momenta;
  for (const at::Tensor& parameter : plain.parameters()) {
    momenta.push_back(at::zeros_like(parameter));
  }
  for (int step = 0; step < kSteps; ++step) {
    plain.zero_grad();
    plain.loss(step).backward();
    auto momentum = momenta.begin();
    for (const at::Tensor& parameter : plain.parameters()) {
      parameter.detach().sub_((momentum++)->mul_(options.beta1).add_(parameter.grad()), options.lr);
    }
  }

  runtime::rule_kinds().push_back(momentum_rule);
  for (const Offload place : {Offload::None, Offload::Cpu}) {
    Config config = paging_config();
    config.offload_optimizer_device = place;
    Engine engine(config);
    Stack model;
    Optimizer optimizer = engine.prepare(model, options);
    for (int step = 0; step < kSteps; ++step) {
      engine.backward(model.loss(step));
      optimizer.step();
    }
    EXPECT_LT(largest_difference(flat(model, &engine), flat(plain)), 1e-5);
  }
  runtime::rule_kinds().pop_back();

  Engine engine(paging_config());
  EXPECT_THAT([&] { static_cast<void>(engine.prepare(plain, options)); },
              ::testing::ThrowsMessage<InputError>(::testing::HasSubstr("no update rule \"momentum\"")));
}

} // namespace
} // namespace dt::testing
