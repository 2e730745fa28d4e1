// When ranks wait for each other, and how they sum between machines.

#include <dt/interop.h>
#include <gtest/gtest.h>

#include <array>
#include <chrono>
#include <thread>

#include "comm/world.h"
#include "tests/comm/nccl_stand_in.h"
#include "tests/runtime/models.h"

namespace dt::testing {
namespace {

/// Returns whether a message came, within a time that only a hang reaches.
bool await_message(comm::World& world) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (std::chrono::steady_clock::now() < deadline) {
    if (world.poll()) {
      return true;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

TEST(Meetings, ARankLeavesBackwardWhileAnotherIsStillInIt) {
  if (ranks() == 1) {
    GTEST_SKIP() << "one rank meets nobody";
  }
  Stack plain(1);
  plain.loss().backward();
  const double norm =
      at::cat({plain.layers[0]->weight.grad().flatten(), plain.layers[0]->bias.grad()}).norm().item<double>();

  comm::World outside;
  Engine engine(paging_config());
  Stack model(1);
  Optimizer optimizer = engine.prepare(model, {});
  const at::Tensor loss = model.loss();
  if (rank() == 1) {
    loss.register_hook([&](const at::Tensor&) { EXPECT_TRUE(await_message(outside)); });
  }
  engine.backward(loss);
  if (rank() == 0) {
    outside.send(1, std::array<std::int64_t, 1>{});
  }
  EXPECT_NEAR(optimizer.step().value_or(StepResult{}).grad_norm, norm, 1e-5 * norm);
}

/// Every type holds these values exactly, and fp32 holds their sums, which 16 bits would round and fp16 overflow.
at::Tensor term_of(int of_rank) {
  return seeded({32, 32}, of_rank).mul(60).add(128).clamp(0, 255).round().mul(128);
}

// tests/faults/test_hosts.py runs it.
TEST(Machines, NcclSumsInFp32UnlessTheOrderIsFixed) {
  if (comm::World world; world.size() != 8 || world.local_size() != 4 || !nccl_stand_in::install()) {
    GTEST_SKIP() << "needs two machines of four ranks, and the stand-in for NCCL";
  }
  at::Tensor mean = at::zeros({32, 32}, at::kDouble);
  for (int other = 0; other < ranks(); ++other) {
    mean += term_of(other).to(at::kDouble) / ranks();
  }
  for (const bool deterministic : {false, true}) {
    for (const Precision precision : {Precision::Fp32, Precision::Bf16, Precision::Fp16}) {
      Config config = paging_config();
      config.zero_stage = precision == Precision::Fp16 ? 0 : 3;
      config.mixed_precision = precision;
      config.deterministic = deterministic && rank() == 5; // One rank's wish binds all.
      SCOPED_TRACE(describe(config));
      Engine engine(config);
      Stack model(1);
      Optimizer optimizer = engine.prepare(model, {});
      interop::expose(optimizer);
      const at::Tensor weight = model.layers[0]->weight;
      const at::Tensor loss = weight.to(at::kFloat).mul(term_of(rank()).to(engine.device())).sum();
      const std::int64_t before = nccl_stand_in::counts().reduce_scatters;
      interop::backward(engine, {loss}, [&] { loss.backward(); }, 1, true);
      EXPECT_TRUE(weight.grad().cpu().equal(mean.to(engine.dtype())));
      EXPECT_EQ(nccl_stand_in::counts().reduce_scatters - before, deterministic ? 0 : 1);
    }
  }
}

} // namespace
} // namespace dt::testing
