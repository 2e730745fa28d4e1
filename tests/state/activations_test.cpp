// The inputs of recomputed calls, kept on the host. The simulated device throws at any race.

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dt/recompute.h>
#include <gmock/gmock.h>

#include <optional>
#include <utility>

#include "simulator/timing.h"
#include "tests/runtime/models.h"

namespace dt::testing {
namespace {

using Tensors = std::vector<at::Tensor>;

constexpr std::int64_t kWidth = 32;
constexpr std::int64_t kRows = 512;
constexpr std::int64_t kInputBytes = kRows * kWidth * 4;

Config with_activations(Offload where) {
  Config config = paging_config();
  config.offload_activation_device = where;
  return config;
}

/// Each layer is recomputed, and sees a context that is shared by all and that nobody else keeps.
at::Tensor recomputed_loss(Stack& model, at::Tensor x) {
  const at::Tensor context = x.sin();
  for (torch::nn::Linear& layer : model.layers) {
    x = recompute([layer](const Tensors& in) mutable { return Tensors{in[0] + layer(in[0] * in[1]).tanh()}; },
                  {x, context})[0];
  }
  return x.square().mean();
}

TEST(HostActivations, LowerThePeakAndChangeNoBit) {
  constexpr int kDepth = 24;
  Tensors results;
  std::vector<std::int64_t> peaks;
  for (const Offload where : {Offload::None, Offload::Cpu}) {
    Engine engine(with_activations(where));
    Stack model(kDepth, kWidth);
    Optimizer optimizer = engine.prepare(model, {});
    for (int step = 0; step < 3; ++step) {
      engine.backward(recomputed_loss(model, model.input(step, kRows - step)));
      optimizer.step();
    }
    peaks.push_back(engine.memory().peak_device_bytes.value_or(0));
    results.push_back(flat(model, &engine));
    EXPECT_EQ(engine.memory().host.contains("activations"), where == Offload::Cpu);
  }
  EXPECT_TRUE(results[0].equal(results[1]));
  if (accelerator() == DeviceKind::Sim) { // CUDA reserves memory in far larger blocks than these.
    EXPECT_GE(peaks[0] - peaks[1], (kDepth - 4) * kInputBytes);
  }
}

TEST(HostActivations, ASteadyStepMovesEachOnceAndNeitherPinsNorWaits) {
  if (accelerator() != DeviceKind::Sim) {
    GTEST_SKIP() << "it reads the simulated device's counters";
  }
  const Engine engine(with_activations(Offload::Cpu));
  Stack model(3, kWidth);
  model.to(engine.device());
  // More than a chunk of host memory, so that some inputs lie in two.
  const std::int64_t rows = 40'000;
  const at::Tensor input = model.input(0, rows);
  std::vector<at::Tensor> old_losses; // Their graphs must not keep the host's memory.
  for (int step = 0; step < 3; ++step) {
    sim::reset_counters();
    old_losses.emplace_back(recomputed_loss(model, input)).backward();
  }
  const sim::Counters counters = sim::counters();
  EXPECT_EQ(counters.registrations + counters.pinned_allocations + counters.pageable_copies, 0);
  EXPECT_THAT(counters.host_waits, ::testing::IsEmpty());
  EXPECT_EQ(counters.downloaded_bytes, 4 * input.nbytes());
  EXPECT_EQ(counters.uploaded_bytes, 3 * input.nbytes()); // `input` never left.

  Stack plain(3, kWidth);
  recomputed_loss(plain, input.cpu()).backward();
  EXPECT_LT(largest_difference(model.layers[0]->weight.grad() / 3, plain.layers[0]->weight.grad()), 1e-5);
}

TEST(HostActivations, KeepAnyLayoutThroughNestingRepeatsAndTheEnginesEnd) {
  Tensors gradients;
  for (const Offload where : {Offload::None, Offload::Cpu}) {
    std::optional<Engine> engine(std::in_place, with_activations(where));
    const at::Tensor leaf = seeded({kRows, 2 * kWidth}, 1).to(engine->device()).requires_grad_();
    std::vector<std::vector<std::int64_t>> strides;
    const auto body = [&](const Tensors& in) {
      strides.push_back({in[0].stride(0), in[1].stride(1), in[2].stride(0), in[0].storage_offset() % 64});
      const auto inner = [](const Tensors& own) { return Tensors{own[0].sin()}; };
      return Tensors{(recompute(inner, {in[0] * in[1].t()})[0] * in[2] * in[3]).sum(0)};
    };
    const at::Tensor loss =
        recompute(body, {leaf.exp().narrow(1, 3, kWidth), leaf.cos().narrow(1, 0, kWidth).t(),
                         leaf.tanh().narrow(1, 1, kWidth).expand({2, -1, -1}), leaf.narrow(1, 0, kWidth).gt(0)})[0]
            .sum();
    loss.backward({}, /*retain_graph=*/true);
    engine.reset();
    loss.backward();
    EXPECT_THAT(strides, ::testing::ElementsAre(strides[0], strides[0], strides[0]));
    EXPECT_THROW(loss.backward(), c10::Error);
    gradients.push_back(leaf.grad().cpu());
  }
  EXPECT_TRUE(gradients[0].equal(gradients[1]));
}

TEST(HostActivations, AfterTheEnginesEndTheHostsMemoryOutlastsItsUploads) {
  std::optional<Engine> engine(std::in_place, with_activations(Offload::Cpu));
  const at::Tensor values = seeded({kRows, kWidth}, 1);
  const at::Tensor leaf = values.to(engine->device()).requires_grad_();
  at::Tensor loss = recompute([](const Tensors& in) { return Tensors{in[0].sin()}; }, {leaf * 2})[0].sum();
  engine.reset();
  std::exchange(loss, {}).backward(); // The graph is the last owner of that memory.
  EXPECT_LT(largest_difference(leaf.grad(), (values * 2).cos() * 2), 1e-5);
}

TEST(HostActivations, GraphsThatAreDroppedOrFailLeaveNothingBehind) {
  Engine engine(with_activations(Offload::Cpu));
  const at::Tensor leaf = seeded({kRows, kWidth}, 1).to(engine.device()).requires_grad_();
  const auto sine = [](const Tensors& in) { return Tensors{in[0].sin()}; };
  const auto fail = [](const Tensors&) -> Tensors { throw std::runtime_error("no"); };
  recompute(sine, {leaf.exp()})[0].sum().backward();
  const std::int64_t before = device_bytes(engine.device());
  const std::int64_t host = engine.memory().host.at("activations");
  for (int round = 0; round < 200; ++round) { // More than the host memory that it has would hold.
    const at::Tensor dropped = recompute(sine, {leaf.exp()})[0];
    recompute(sine, {leaf.cos()})[0].sum().backward(); // It sends for the other's input.
    EXPECT_THROW(static_cast<void>(recompute(fail, {leaf.tan()})), std::runtime_error);
  }
  EXPECT_EQ(device_bytes(engine.device()), before);
  EXPECT_EQ(engine.memory().host.at("activations"), host);
}

TEST(HostActivations, CallsOnUnrelatedStreamsTakeTurnsWithTheHostsMemory) {
  const Engine engine(with_activations(Offload::Cpu));
  const c10::impl::VirtualGuardImpl device(engine.device().type());
  const auto sine = [](const Tensors& in) { return Tensors{in[0].sin()}; };
  const Tensors values{seeded({kRows, kWidth}, 1), seeded({kRows, kWidth}, 2)};
  const Tensors leaves{values[0].to(engine.device()).requires_grad_(), values[1].to(engine.device()).requires_grad_()};
  const std::vector streams{device.getStreamFromGlobalPool(engine.device()),
                            device.getStreamFromGlobalPool(engine.device())};
  device.getStream(engine.device()).synchronize();
  for (const std::size_t call : {0, 1}) {
    const c10::StreamGuard on_stream(streams[call]);
    // A product's backward does not keep its result, so this input really leaves the device.
    const at::Tensor loss = recompute(sine, {leaves[call] * 2})[0].sum();
    loss.backward();
  }
  for (const std::size_t call : {0, 1}) {
    streams[call].synchronize();
    EXPECT_LT(largest_difference(leaves[call].grad(), (values[call] * 2).cos() * 2), 1e-5);
  }
}

TEST(HostActivations, AnInputThatChangesLaterIsKeptAsItWas) {
  const Engine engine(with_activations(Offload::Cpu));
  const at::Tensor weight = at::ones({}, engine.device()).requires_grad_();
  const at::Tensor input = at::ones({kRows, kWidth}, engine.device());
  const auto scale = [&](const Tensors& in) { return Tensors{(in[0] * weight).mean()}; };
  const at::Tensor first = recompute(scale, {input})[0];
  (first + recompute(scale, {input.add_(1)})[0]).backward();
  EXPECT_EQ(weight.grad().item<float>(), 3);
}

} // namespace
} // namespace dt::testing
