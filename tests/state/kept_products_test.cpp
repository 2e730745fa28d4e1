// The products that dt::recompute keeps. The reference is a plain call of the same function.

#include "runtime/autograd/kept_products.h"

#include <ATen/ATen.h>
#include <dt/recompute.h>
#include <gmock/gmock.h>

#include "runtime/paging/paged_storage.h"
#include "runtime/plan/report.h"
#include "simulator/timing.h"
#include "tests/runtime/models.h"

namespace dt::testing {
namespace {

using Tensors = std::vector<at::Tensor>;

constexpr std::int64_t kWidth = 512;
constexpr std::int64_t kTokens = 256;

Config with_activations(Offload where) {
  Config config = paging_config();
  config.offload_activation_device = where;
  return config;
}

/// It has attention with and without dropout, and writes to a product through a view that no version counter sees.
at::Tensor block(const at::Tensor& x, const at::Tensor& weight) {
  const at::Tensor heads = at::matmul(x, weight).add_(1).view({1, kTokens, 32, -1}).transpose(1, 2).narrow(1, 0, 2);
  const at::Tensor attended = at::scaled_dot_product_attention(heads, heads, heads) +
                              at::scaled_dot_product_attention(heads, heads, heads, {}, /*dropout_p=*/0.5);
  const at::Tensor mixed = at::linear(at::dropout(x, 0.5, /*train=*/true), weight, weight[0]).relu_();
  return x + (0.1 * mixed * attended.mean({1, 3}).unsqueeze(2));
}

/// Returns the gradients of two backwards through one graph.
at::Tensor gradients(at::Device device, bool recomputes) {
  torch::manual_seed(0);
  const at::Tensor weight = (seeded({kWidth, kWidth}, 1) / 32).to(device).requires_grad_();
  at::Tensor x = seeded({1, kTokens, kWidth}, 2).to(device);
  for (int depth = 0; depth < 3; ++depth) {
    x = recomputes ? recompute([weight](const Tensors& in) { return Tensors{block(in[0], weight)}; }, {x})[0]
                   : block(x, weight);
  }
  const at::Tensor loss = x.square().mean();
  loss.backward({}, /*retain_graph=*/true);
  loss.backward();
  return weight.grad().cpu();
}

TEST(KeptProducts, ChangeNoBit) {
  for (const Offload where : {Offload::None, Offload::Cpu}) {
    const Engine engine(with_activations(where));
    const at::Tensor recomputed = gradients(engine.device(), true);
    EXPECT_TRUE(recomputed.allclose(gradients(engine.device(), false), 1e-4, 1e-7));
    for (const double multiple : {1.0, 8.0}) {
      runtime::ProductAllowance allowance;
      allowance.set(multiple);
      EXPECT_TRUE(gradients(engine.device(), true).equal(recomputed)) << multiple;
      EXPECT_GT(allowance.take_totals().products, 0);
    }
  }
}

TEST(KeptProducts, AreTheCostliestThatFitAndAreNotComputedAgain) {
  if (accelerator() != DeviceKind::Sim) {
    GTEST_SKIP() << "it reads the simulated device's counters";
  }
  const Engine engine(with_activations(Offload::Cpu));
  const at::Tensor weight = seeded({8 * kWidth, kWidth}, 1).to(engine.device());
  const at::Tensor x = seeded({kTokens, kWidth}, 2).to(engine.device()).requires_grad_();
  // The two results are of the input's size, and the second takes eight times the arithmetic of the first.
  const auto function = [weight](const Tensors& in) {
    return Tensors{in[0].mm(weight.narrow(0, 0, kWidth)).repeat({1, 8}).mm(weight).sin()};
  };
  const auto backward_seconds = [&](double multiple) {
    runtime::ProductAllowance allowance;
    allowance.set(multiple);
    sim::reset_counters();
    const at::Tensor loss = recompute(function, {x})[0].sum();
    EXPECT_EQ(sim::counters().downloaded_bytes, (1 + std::min(multiple, 2.0)) * x.nbytes());
    sim::reset_counters();
    loss.backward();
    return sim::counters().busy_seconds.at(0);
  };
  const double none = backward_seconds(0);
  const double one = backward_seconds(1);
  const double both = backward_seconds(5);
  EXPECT_GT(one - both, 0);
  EXPECT_GT(none - one, 4 * (one - both));
}

/// Frozen weights fill the cache. In the last step something else takes the rest of the device before one block.
double norm_when_memory_runs_short(double multiple) {
  Config config = paging_config();
  config.device_memory = 96 * kMiB;
  config.bucket_size = kMiB;
  config.weight_cache.reset();
  Engine engine(config);
  Stack frozen(24, kWidth);
  Stack head(1, kWidth);
  engine.manage(frozen);
  Optimizer optimizer = engine.prepare(head, {.lr = 0});
  runtime::ProductAllowance allowance;
  allowance.set(multiple);
  double norm = 0;
  for (int step = 0; step < 4; ++step) {
    at::Tensor x = head.forward(head.input(0, 32));
    at::Tensor other;
    for (std::size_t first = 0; first < frozen.layers.size(); first += 3) {
      if (step == 3 && first == 15) {
        other =
            at::empty({*config.device_memory - device_bytes(x.device()) - (32 * kKiB)}, x.options().dtype(at::kByte));
      }
      const auto three_alike = [&frozen, first](const Tensors& in) {
        const auto layer = [&](std::size_t index) { return frozen.layers[first + index](in[0]); };
        const at::Tensor query = layer(0);
        const at::Tensor key = layer(1);
        return Tensors{in[0] + (query * key.sigmoid()) + layer(2).tanh()};
      };
      x = recompute(three_alike, {x})[0];
    }
    engine.backward(x.square().mean());
    norm = optimizer.step()->grad_norm;
  }
  return norm;
}

TEST(KeptProducts, AreNotConfusedByAnOperatorThatRunsOutOfMemory) {
  if (accelerator() != DeviceKind::Sim || ranks() > 1) {
    GTEST_SKIP() << "it fills one simulated device to the byte";
  }
  const std::int64_t repeats = runtime::operators_repeated();
  EXPECT_EQ(norm_when_memory_runs_short(8), norm_when_memory_runs_short(0));
  EXPECT_EQ(runtime::operators_repeated(), repeats + 2);
}

TEST(KeptProducts, AFunctionThatChangesBetweenItsRunsIsRefused) {
  runtime::ProductAllowance allowance;
  allowance.set(4);
  const at::Tensor x = seeded({2, kWidth}, 1).requires_grad_();
  int runs = 0;
  const auto changing = [&](const Tensors& in) { return Tensors{in[0].mm(at::ones({kWidth, ++runs})).sum()}; };
  EXPECT_THAT([&] { recompute(changing, {x})[0].backward(); },
              ::testing::ThrowsMessage<c10::Error>(::testing::HasSubstr("Make both runs alike")));
}

TEST(KeptProducts, APlanOfVersionOneIsReadAsKeepingNone) {
  const auto plan = runtime::from_json(R"({"version": 1, "fits": true, "ranks": 2, "choices": {"zero_stage": 1,
      "offload_optimizer_device": "cpu", "offload_param_device": "none", "offload_activation_device": "none",
      "frozen_host_memory": 0, "optimizer_host_memory": null, "gradient_accumulation_steps": 2, "micro_batch": 3,
      "recompute": true, "tradeoffs": {"decode_tile": 512}, "weight_cache": {}}})",
                                       {});
  ASSERT_TRUE(plan);
  EXPECT_EQ(plan->setup.choices.micro_batch, 3);
  EXPECT_EQ(plan->setup.choices.tradeoffs.at("decode_tile"), 512);
  EXPECT_EQ(plan->setup.kept_products, 0);
}

} // namespace
} // namespace dt::testing
