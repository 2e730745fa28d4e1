// A lone CPU rank sums and updates on LibTorch's own threads.

#include "base/team.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <gtest/gtest.h>

#include <set>
#include <thread>

#include "tests/runtime/models.h"

namespace dt::testing {
namespace {

[[nodiscard]] auto use_threads(int count) {
  const int before = at::get_num_threads();
  at::set_num_threads(count);
  return c10::make_scope_exit([before] { at::set_num_threads(before); });
}

TEST(Team, TakesEachIndexOnceOnAllItsThreads) {
  const auto threads = use_threads(3);
  for (const int count : {0, 1, 7}) {
    std::vector<std::vector<std::thread::id>> takers(count);
    for_each_on_team(count, [&](std::int64_t index) { takers.at(index).push_back(std::this_thread::get_id()); });
    std::set<std::thread::id> all;
    for (const auto& of_index : takers) {
      ASSERT_EQ(of_index.size(), 1);
      all.insert(of_index.front());
    }
    EXPECT_EQ(all.size(), std::min(count, at::get_num_threads()));
  }
}

TEST(Team, TrainsToTheBitAsTheWorkerDoes) {
  if (ranks() > 1) {
    GTEST_SKIP() << "several ranks always use the worker";
  }
  const auto train = [](int count, int accumulation) {
    const auto threads = use_threads(count);
    Engine engine({.gradient_accumulation_steps = accumulation, .device = DeviceKind::Cpu});
    torch::nn::Module model;
    const at::Tensor large = model.register_parameter("large", seeded({300'001}, 1));
    const at::Tensor small = model.register_parameter("small", seeded({77}, 2));
    Optimizer optimizer = engine.prepare(model, {.eps = 1e-3});
    optimizer.set_max_grad_norm(1);
    for (int turn = 0; turn < 3 * accumulation; ++turn) {
      engine.backward(large.mul(seeded(large.sizes(), 3 + turn)).sum() + small.square().sum());
      optimizer.step();
    }
    return flat(model, &engine);
  };
  for (const int accumulation : {1, 2}) {
    EXPECT_TRUE(train(3, accumulation).equal(train(1, accumulation)));
  }
}

} // namespace
} // namespace dt::testing
