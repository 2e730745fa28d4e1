#include "simulator/timing.h"

#include "tests/simulator/fixture.h"

#include <ATen/ops/conv2d.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <thread>

namespace dt::sim {
namespace {

using testing::ElementsAre;
using testing::Pair;

constexpr double kClose = 1e-9;
constexpr std::int64_t kFloats = 250'000'000; // 1 GB: a second up, two seconds down.

/// A GPU with round rates. Memory is so fast, and launching so cheap, that only what a test looks at takes time.
class Timing : public DeviceTest {
 protected:
  Timing() { use(profile); }

  void use(const Profile& card) {
    install({.profile = card, .shapes_only = true});
    start = host_time();
  }

  [[nodiscard]] double elapsed() const { return host_time() - start; }
  [[nodiscard]] double finish() const {
    synchronize();
    return elapsed();
  }
  [[nodiscard]] at::Tensor blank(at::IntArrayRef sizes, at::ScalarType type = at::kFloat) const {
    return at::empty(sizes, at::dtype(type).device(device));
  }

  Profile profile{.half_flops = 4e9,
                  .float_flops = 1e9,
                  .memory_bytes = 1e30,
                  .upload_bytes = 1e9,
                  .download_bytes = 0.5e9,
                  .launch_seconds = 0,
                  .staging_bytes = 0.25e9,
                  .host_update_elements = 1e6,
                  .disk_bytes = 1e8};
  double start = 0;
};

at::Tensor pinned_gigabyte() {
  return at::empty({kFloats}, at::TensorOptions().pinned_memory(true));
}

TEST_F(Timing, ProductsRunAtTheRateOfTheirType) {
  const auto seconds = [&](at::ScalarType type, int capability) {
    profile.compute_capability = capability;
    use(profile);
    blank({1000, 2000}, type).mm(blank({2000, 500}, type));
    return finish();
  };
  EXPECT_NEAR(seconds(at::kFloat, 80), 2, kClose);
  EXPECT_NEAR(seconds(at::kBFloat16, 80), 0.5, kClose);
  EXPECT_NEAR(seconds(at::kHalf, 75), 0.5, kClose);
  EXPECT_NEAR(seconds(at::kBFloat16, 75), 2, kClose);
}

TEST_F(Timing, ConvolutionAndAttentionCountTheirOperations) {
  const double filtering = 2.0 * (2 * 20 * 100 * 100) * (10 * 3 * 3) / 1e9;
  const at::Tensor image =
      at::conv2d(blank({2, 10, 100, 100}).requires_grad_(), blank({20, 10, 3, 3}).requires_grad_(), {}, 1, 1);
  EXPECT_NEAR(finish(), filtering, kClose);
  image.sum().backward();
  EXPECT_NEAR(finish(), 3 * filtering, kClose);

  use(profile);
  const double scoring = 2.0 * 4 * 1000 * 500 * 64 / 1e9;
  const at::Tensor keys = blank({1, 4, 500, 64});
  const at::Tensor attended = at::scaled_dot_product_attention(blank({1, 4, 1000, 64}).requires_grad_(), keys, keys);
  EXPECT_NEAR(finish(), 2 * scoring, kClose);
  attended.sum().backward();
  EXPECT_NEAR(finish(), 7 * scoring, kClose);
}

TEST_F(Timing, OtherKernelsRunAtTheRateOfMemoryOrOfLaunching) {
  profile.memory_bytes = 1e9;
  profile.launch_seconds = 0.25;
  use(profile);
  const at::Tensor x = blank({kFloats});
  x.add(blank({kFloats}));
  x.neg();
  EXPECT_NEAR(elapsed(), 0.5, kClose);
  EXPECT_NEAR(finish(), 0.25 + 3 + 2, kClose);

  use(profile);
  for (int i = 0; i < 8; ++i) {
    x.narrow(0, 0, 1000).zero_();
  }
  EXPECT_NEAR(finish(), 8 * 0.25 + 4e-6, kClose);
}

TEST_F(Timing, EachDirectionOfTheLinkCarriesOneCopyAtATime) {
  const std::array pins{pinned_gigabyte(), pinned_gigabyte()};
  const std::array buffers{blank({kFloats}), blank({kFloats})};
  on(first, [&] { buffers[0].copy_(pins[0], true); });
  on(second, [&] { pins[1].copy_(buffers[1], true); });
  EXPECT_EQ(elapsed(), 0);
  EXPECT_NEAR(finish(), 2, kClose);

  use(profile);
  on(first, [&] { pins[0].copy_(buffers[0], true); });
  on(second, [&] { pins[1].copy_(buffers[1], true); });
  EXPECT_NEAR(finish(), 4, kClose);
}

TEST_F(Timing, ACopyThatIsReadyPassesOneThatIsNot) {
  const at::Tensor pin = pinned_gigabyte();
  const std::array buffers{blank({kFloats}), blank({kFloats})};
  on(first, [&] {
    occupy_stream(5);
    buffers[0].copy_(pin, true);
  });
  on(second, [&] { buffers[1].copy_(pin, true); }).synchronize();
  EXPECT_NEAR(elapsed(), 1, kClose);
  EXPECT_NEAR(finish(), 6, kClose);
}

TEST_F(Timing, ADoubleBufferedPipelineRunsAtItsSlowestStage) {
  constexpr int kLayers = 10;
  const at::Tensor weights = pinned_gigabyte();
  const std::array slots{blank({kFloats}), blank({kFloats})};
  for (const double work : {0.25, 3.0}) {
    use(profile);
    std::array free{on(compute, [] {}), on(compute, [] {})};
    for (int layer = 0; layer < kLayers; ++layer) {
      free[layer % 2].block(first);
      on(first, [&] { slots[layer % 2].copy_(weights, true); }).block(compute);
      free[layer % 2] = on(compute, [&] {
        slots[layer % 2].sum();
        occupy_stream(work);
      });
    }
    EXPECT_NEAR(finish(), kLayers * std::max(1.0, work) + std::min(1.0, work), kClose);
    const Counters totals = counters();
    EXPECT_NEAR(totals.busy_seconds.at(compute.id()), kLayers * work, kClose);
    EXPECT_NEAR(totals.busy_seconds.at(first.id()), kLayers, kClose);
    EXPECT_EQ(totals.uploaded_bytes, kLayers * kFloats * 4);
  }
}

TEST_F(Timing, APageableCopyHoldsTheHostUp) {
  blank({kFloats / 100}).copy_(at::empty({kFloats / 100}), /*non_blocking=*/true);
  EXPECT_NEAR(elapsed(), 0.04, kClose);
  EXPECT_EQ(counters().pageable_copies, 1);
}

TEST_F(Timing, EventsMeasureTheirStream) {
  const c10::Event before = on(first, [] { occupy_stream(1); });
  const c10::Event after = on(first, [] { occupy_stream(2); });
  after.synchronize();
  EXPECT_NEAR(before.elapsedTime(after), 2000, 1e-6);
}

TEST_F(Timing, AQueryAnswersForThisThreadsTimeAndASpinEnds) {
  const c10::Event done = on(first, [] { occupy_stream(100); });
  EXPECT_FALSE(done.query());
  EXPECT_FALSE(first.query());
  EXPECT_LT(elapsed(), 1e-5);
  int turns = 0;
  while (!done.query()) {
    ++turns;
  }
  EXPECT_LT(turns, 40);
  EXPECT_NEAR(elapsed(), 100, kClose);

  const c10::Event later = on(first, [] { occupy_stream(1); });
  spend_host_time(1.5);
  EXPECT_TRUE(later.query());
  EXPECT_TRUE(counters().host_waits.empty());
}

TEST_F(Timing, HostWorkRunsAtTheProfilesRates) {
  spend_host_update(2'000'000);
  spend_staging(1'000'000'000);
  spend_disk(800'000'000);
  advance_host_time(start + 1);
  EXPECT_NEAR(elapsed(), 2 + 4 + 8, kClose);
}

TEST_F(Timing, AWorkerOverlapsTheThreadThatFeedsIt) {
  const at::Tensor pin = pinned_gigabyte();
  const at::Tensor buffer = blank({kFloats});
  const c10::Event downloaded = on(first, [&] { pin.copy_(buffer, true); });
  std::optional<c10::Event> uploaded;
  double updated = 0;
  std::thread worker([&, handed_over = host_time()] {
    advance_host_time(handed_over);
    downloaded.synchronize();
    spend_host_update(3'000'000);
    updated = host_time();
    uploaded = on(second, [&] { buffer.copy_(pin, true); });
  });
  const auto worker_id = worker.get_id();
  worker.join();
  EXPECT_EQ(elapsed(), 0);
  EXPECT_NEAR(updated - start, 2 + 3, kClose);
  EXPECT_THAT(counters().host_waits, ElementsAre(Pair(worker_id, 1)));

  occupy_stream(4);
  uploaded.value().block(compute);
  occupy_stream(1);
  compute.synchronize();
  EXPECT_NEAR(elapsed(), 2 + 3 + 1 + 1, kClose);
}

TEST_F(Timing, BackwardBorrowsTheMainThreadsClock) {
  const at::Tensor loss = blank({8}).requires_grad_().sum();
  spend_host_time(1);
  std::thread::id hook_thread;
  double seen = 0;
  loss.register_hook([&](const at::Tensor&) {
    hook_thread = std::this_thread::get_id();
    seen = elapsed();
    occupy_stream(2);
    compute.synchronize();
  });
  loss.backward();
  EXPECT_NE(hook_thread, std::this_thread::get_id());
  EXPECT_NEAR(seen, 1, kClose);
  EXPECT_NEAR(elapsed(), 3, kClose);
  EXPECT_THAT(counters().host_waits, ElementsAre(Pair(std::this_thread::get_id(), 1)));
}

TEST_F(Timing, CountersSeeEveryWaitAndEveryPinning) {
  install();
  const at::Tensor x = filled({8}, 1);
  const auto waits = [&](const std::function<void()>& work) {
    reset_counters();
    work();
    return counters().host_waits[std::this_thread::get_id()];
  };
  const at::Tensor pin = pinned(8, 0);
  EXPECT_EQ(waits([&] { x.sum().item(); }), 1);
  EXPECT_EQ(waits([&] { x.nonzero(); }), 1);
  EXPECT_EQ(waits([&] { x.index({x > 0}); }), 1);
  EXPECT_EQ(waits([&] { x.index({x.to(at::kLong)}); }), 0);
  EXPECT_EQ(waits([&] { x.copy_(pin); }), 1);
  EXPECT_EQ(waits([&] { at::empty({8}).copy_(x, true); }), 1);
  EXPECT_EQ(waits([&] { pinned(8, 0).copy_(x, true); }), 0);

  std::array<char, 64> arena{};
  ASSERT_TRUE(register_host_memory(arena.data(), arena.size()));
  unregister_host_memory(arena.data());
  const Counters totals = counters();
  EXPECT_EQ(totals.downloaded_bytes, 32);
  EXPECT_EQ(totals.pinned_allocations, 1);
  EXPECT_EQ(totals.registrations, 1);
}

TEST_F(Timing, ABadProfileIsRefused) {
  EXPECT_THAT([] { (void)profile_named("rtx-4091"); },
              testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr("rtx-4090")));
  EXPECT_THAT(error_of([] { install({.profile = {.upload_bytes = 0}}); }), testing::HasSubstr("must be positive"));
}

} // namespace
} // namespace dt::sim
