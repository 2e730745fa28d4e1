// tests/python/test_contract.py tries the interop layer broadly. These are its races and its memory.

#include <dt/interop.h>
#include <gmock/gmock.h>

#include "tests/runtime/models.h"

namespace dt::testing {
namespace {

void backward(Engine& engine, const at::Tensor& loss) {
  interop::backward(engine, {loss}, [&] { loss.backward(); }, 1, true);
}

TEST(Interop, AGradientMayBeClearedWhileItsNeighboursAreBeingReduced) {
  for (const Offload place : {Offload::None, Offload::Cpu}) {
    Config config = paging_config();
    config.offload_optimizer_device = place;
    Engine engine(config);
    Stack model(3);
    Stack plain(3);
    Optimizer optimizer = engine.prepare(model, {});
    interop::expose(optimizer);
    backward(engine, model.loss());
    plain.loss().backward();
    for (Stack* each : {&model, &plain}) {
      each->layers[0]->bias.mutable_grad().reset();
    }
    backward(engine, model.loss(1));
    plain.loss(1).backward();
    for (std::size_t index = 0; index < plain.parameters().size(); ++index) {
      EXPECT_LT(largest_difference(model.parameters()[index].grad(), plain.parameters()[index].grad()), 1e-5);
    }
  }
}

TEST(Interop, InLockstepAnyNumberOfTensorsIsWrittenInLittleMemory) {
  constexpr std::int64_t kWidth = 64;
  constexpr std::int64_t kWeightBytes = kWidth * kWidth * 4;
  Engine engine(paging_config());
  Stack model(60, kWidth);
  Stack plain(60, kWidth);
  Optimizer optimizer = engine.prepare(model, {.rule = interop::kExternalRule});
  interop::expose(optimizer);
  backward(engine, model.loss());
  plain.loss().backward();

  const torch::NoGradGuard no_grad;
  const std::int64_t before = device_bytes(engine.device());
  std::vector<at::Tensor> state;
  interop::begin_lockstep(engine);
  for (const at::Tensor& parameter : model.parameters()) {
    parameter.sub_(state.emplace_back(parameter.grad().mul(0.1)));
    EXPECT_LT(device_bytes(engine.device()) - before, 15 * kWeightBytes);
  }
  for (const at::Tensor& tensor : state) {
    interop::page_out(engine, tensor);
  }
  interop::end_lockstep(engine);
  EXPECT_EQ(engine.memory().host["optimizer state"], 60 * (kWeightBytes / ranks()));

  for (const at::Tensor& parameter : plain.parameters()) {
    parameter.sub_(parameter.grad(), 0.1);
  }
  EXPECT_LT(largest_difference(flat(model, &engine), flat(plain)), 1e-4);
  EXPECT_LT(largest_difference(state.front(), plain.parameters().front().grad().mul(0.1)), 1e-4);
}

} // namespace
} // namespace dt::testing
