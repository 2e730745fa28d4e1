#include "tests/simulator/fixture.h"
#include "tests/simulator/workloads.h"

#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/scaled_dot_product_attention.h>

namespace dt::sim {
namespace {

using Arithmetic = DeviceTest;
using testing::HasSubstr;

TEST_F(Arithmetic, TrainingEqualsTheCpuToTheBit) {
  const std::int64_t before = allocated();
  for (const Workload& workload : workloads()) {
    for (const auto type : {at::kFloat, at::kBFloat16}) {
      SCOPED_TRACE(c10::str(workload.name, " in ", type));
      const auto expected = train(workload, at::dtype(type), 16, 3);
      const auto actual = train(workload, at::dtype(type).device(device), 16, 3);
      ASSERT_EQ(actual.size(), expected.size());
      for (std::size_t i = 0; i < actual.size(); ++i) {
        EXPECT_EQ(actual[i].device(), device);
        EXPECT_TRUE(actual[i].cpu().equal(expected[i])) << "result " << i;
      }
    }
  }
  EXPECT_EQ(allocated(), before);
}

TEST_F(Arithmetic, ALargeProductIsRoundedOnce) {
  const at::Tensor left = at::randn({192, 4096}).to(at::kBFloat16);
  const at::Tensor right = at::randn({2800, 4096}).to(at::kBFloat16).t();
  const at::Tensor bias = at::randn({2800}).to(at::kBFloat16);
  const at::Tensor exact = bias.to(at::kFloat).addmm(left.to(at::kFloat), right.to(at::kFloat), 8, 0.5);
  const at::Tensor actual = bias.to(device).addmm(left.to(device), right.to(device), 8, 0.5).cpu();
  EXPECT_EQ(actual.scalar_type(), at::kBFloat16);
  EXPECT_TRUE(actual.to(at::kFloat).allclose(exact, 1.0 / 256, 1e-3));
}

TEST_F(Arithmetic, CopiesConvertAndRearrange) {
  const at::Tensor values = at::arange(24, at::kFloat).view({4, 6});
  const auto layouts = [](const at::TensorOptions& options) {
    return std::vector{at::empty({4, 6}, options), at::empty({6, 4}, options).t(),
                       at::empty({4, 12}, options).slice(1, 0, 12, 2), at::empty({4, 6}, options.dtype(at::kHalf))};
  };
  for (const bool non_blocking : {false, true}) {
    for (const bool pin : {false, true}) {
      for (const at::Tensor& host : layouts(at::TensorOptions().pinned_memory(pin))) {
        for (const at::Tensor& on_device : layouts(device)) {
          on_device.fill_(-1).copy_(host.copy_(values), non_blocking);
          on_device.add_(1);
          host.copy_(on_device, non_blocking);
          synchronize();
          EXPECT_TRUE(host.to(at::kFloat).equal(values + 1));
        }
      }
    }
  }
  EXPECT_TRUE(filled({4, 6}, 0).copy_(values[1]).cpu().equal(values[1].expand({4, 6})));
}

TEST_F(Arithmetic, CopiesResolveLazyConjugates) {
  const at::Tensor values = at::randn({8}, at::kComplexFloat);
  const at::Tensor lazy = values.to(device).conj();
  EXPECT_TRUE(lazy.cpu().equal(values.conj_physical()));
  EXPECT_TRUE((lazy * lazy).cpu().equal(values.conj() * values.conj()));
  EXPECT_TRUE(values.conj().to(device).cpu().equal(values.conj_physical()));
  EXPECT_TRUE(values._neg_view().to(device).cpu().equal(-values));
}

TEST_F(Arithmetic, AttentionIsFusedExceptInBfloat16BeforeCapability80) {
  constexpr std::int64_t kTokens = 256;
  constexpr std::int64_t kScoreBytes = kTokens * kTokens * 2;
  const auto extra_bytes = [&](const char* card, at::ScalarType type) {
    const at::Tensor x = filled({1, 1, kTokens, 8}, 1).to(type);
    install({.profile = profile_named(card)});
    at::scaled_dot_product_attention(x, x, x);
    return peak() - allocated();
  };
  EXPECT_LT(extra_bytes("rtx-3060", at::kBFloat16), kScoreBytes);
  EXPECT_LT(extra_bytes("t4", at::kHalf), kScoreBytes);
  EXPECT_GT(extra_bytes("t4", at::kBFloat16), kScoreBytes);
}

TEST_F(Arithmetic, DefaultGeneratorIsTheDevicesOwnAndCanBeRewound) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const at::Generator host = at::globalContext().defaultGenerator(at::kCPU);
  const at::Tensor state = generator.get_state();
  const at::Tensor host_state = host.get_state();
  const auto draw = [&] { return at::dropout(at::randn({64}, device), 0.5, true).cpu(); };
  const at::Tensor drawn = draw();
  EXPECT_FALSE(draw().equal(drawn));
  generator.set_state(state);
  EXPECT_TRUE(draw().equal(drawn));
  EXPECT_TRUE(host.get_state().equal(host_state));
}

TEST_F(Arithmetic, GeneratorsBelongToTheirDevice) {
  at::Generator own = at::globalContext().getAcceleratorHooksInterface(device.type()).getNewGenerator(0);
  at::Generator host = at::globalContext().defaultGenerator(at::kCPU).clone();
  own.set_current_seed(3);
  host.set_current_seed(3);
  EXPECT_TRUE(at::randn({8}, own, device).cpu().equal(at::randn({8}, host)));
  EXPECT_THAT(error_of([&] { at::randn({8}, host, device); }), HasSubstr("for generator"));
}

TEST_F(Arithmetic, SetDataMovesAParameterAsModuleToDoes) {
  const at::Tensor weight = at::arange(4, at::kFloat).requires_grad_();
  weight.set_data(weight.to(device));
  (weight * weight).sum().backward();
  EXPECT_EQ(weight.grad().device(), device);
  EXPECT_TRUE(weight.grad().cpu().equal(2 * at::arange(4, at::kFloat)));
  weight.set_data(weight.cpu());
  EXPECT_TRUE(weight.is_cpu());
}

TEST_F(Arithmetic, ResizingKeepsTheValuesAndCountsTheMemory) {
  const std::int64_t before = allocated();
  const at::Tensor tensor = filled({4}, 5);
  tensor.resize_({1024});
  EXPECT_EQ(allocated() - before, 4096);
  EXPECT_EQ(tensor.narrow(0, 0, 4).sum().item<float>(), 20);
}

} // namespace
} // namespace dt::sim
