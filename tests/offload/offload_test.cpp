#include <ATen/ops/empty.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <fstream>

#include "offload/host_limit.h"
#include "offload/host_worker.h"
#include "offload/memory.h"
#include "offload/slab.h"
#include "simulator/simulator.h"

namespace dt::offload {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Pair;

constexpr std::int64_t kMiB = 1 << 20;

TEST(Memory, ATensorIsOnTheLedgerUntilItsLastViewIsGone) {
  const Device device(open_cpu({.budget = 3 * kMiB}));
  Memory memory(device, {.host_budget = 4 * kMiB, .who = "rank 2 of 4"});
  at::Tensor view = memory.on_device(Purpose::OptimizerState, kMiB / 2, at::kFloat).narrow(0, 0, 1);
  const at::Tensor other = memory.on_device(Purpose::Gradients, kMiB / 4, at::kHalf);
  EXPECT_THAT(
      [&] { static_cast<void>(memory.on_device(Purpose::FrozenWeights, kMiB, at::kByte)); },
      ::testing::ThrowsMessage<c10::OutOfMemoryError>(::testing::HasSubstr(
          "rank 2 of 4: cannot allocate 1.0 MiB on cpu for frozen weights: dt holds 2.5 MiB of this rank's 3.0 MiB "
          "budget (optimizer state 2.0 MiB, gradients 512 KiB).")));
  view.reset();
  EXPECT_THAT(memory.ledger().holdings(Tier::Device), ElementsAre(Pair(Purpose::Gradients, kMiB / 2)));
  EXPECT_THAT(memory.ledger().holdings(Tier::Host), IsEmpty());
}

TEST(Memory, ASharedFileIsOneMemoryCountedInParts) {
  const Device device(open_cpu({}));
  Memory memory(device, {.host_budget = kMiB});
  const auto created = SharedFile::create(2 * kMiB);
  const auto opened = created ? SharedFile::open(created->address()) : std::nullopt;
  if (!created || !opened) {
    FAIL() << "the file could not be shared";
  }
  const at::Tensor first = memory.shared(Purpose::FrozenWeights, kMiB, at::kByte, Pinned::Yes, *created, kMiB, 2);
  const at::Tensor second = memory.shared(Purpose::FrozenWeights, kMiB, at::kByte, Pinned::Yes, *opened, kMiB, 2);
  first.fill_(3);
  EXPECT_EQ(second.sum().item<std::int64_t>(), 3 * kMiB);
  EXPECT_EQ(memory.ledger().total(Tier::Host), kMiB);
  EXPECT_FALSE(SharedFile::open(created->address() + "0")) << "another file at the same path";
}

TEST(Slab, OffersTheWindowWhoseTenantsAreNeededLatest) {
  Slab slab(at::empty({100}, at::kByte), Fence());
  for (int tenant = 0; tenant < 4; ++tenant) {
    EXPECT_EQ(slab.take(tenant, std::int64_t{20} * tenant, 20).size(), 1U);
  }
  const std::vector<std::optional<std::int64_t>> needed_in{9, 7, std::nullopt, 1};
  const auto best = [&](std::int64_t size) {
    return slab.best_window(size, [&](int tenant) { return needed_in.at(tenant); }).value_or(Slab::Window{-1});
  };
  EXPECT_EQ(best(20).offset, 80);
  EXPECT_THAT(best(20).tenants, IsEmpty());
  EXPECT_THAT(best(30).tenants, ElementsAre(0, 1));
  EXPECT_EQ(best(50).offset, -1);

  // A range that two tenants left is guarded by both, and each part until it is taken again.
  const c10::Stream stream(c10::Stream::DEFAULT, sim::install());
  const Fence shared(stream); // One that guards both parts is waited for once.
  slab.give_back(0, {Fence(stream), shared});
  slab.give_back(20, {Fence(stream), shared});
  EXPECT_EQ(slab.take(5, 10, 20).size(), 3U);
  EXPECT_EQ(slab.take(6, 0, 10).size(), 2U);
  EXPECT_EQ(slab.take(7, 30, 10).size(), 2U);
}

TEST(HostWorker, RunsInOrderAndStopsAtAFailure) {
  const HostClock clock;
  HostWorker worker(clock);
  std::vector<int> ran;
  worker.post([&] { ran.push_back(1); });
  worker.finish(worker.post([&] { ran.push_back(2); }));
  worker.post([] { throw std::range_error("no"); });
  worker.post([&] { ran.push_back(3); });
  EXPECT_THROW(worker.finish_all(), std::range_error);
  EXPECT_THAT(ran, ElementsAre(1, 2));
}

class HostLimit : public ::testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root_); }
  void write(const char* path, const char* text) const {
    fs::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text;
  }

  fs::path root_ = fs::temp_directory_path() / ("dt-host-limit-" + std::to_string(getpid()));
};

TEST_F(HostLimit, IsTheTightestOfTheMachineAndEveryCgroupAbove) {
  write("proc/meminfo", "MemTotal: 100 kB\nMemAvailable:   10 kB\n");
  EXPECT_EQ(available_host_memory(root_), 10240);

  write("proc/self/cgroup", "0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "max\n");
  write("sys/fs/cgroup/job/memory.max", "9000\n");
  write("sys/fs/cgroup/job/memory.current", "5000\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 2000\ninactive_file 1000\nactive_file 2000\n");
  EXPECT_EQ(available_host_memory(root_), 7000);
  write("sys/fs/cgroup/job/memory.high", "8000\n");
  EXPECT_EQ(available_host_memory(root_), 6000);
  write("sys/fs/cgroup/job/step/memory.high", "5500\n");
  EXPECT_EQ(available_host_memory(root_), 5500);

  write("proc/self/cgroup", "5:cpu:/other\n4:memory:/hidden\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "1500\n");
  write("sys/fs/cgroup/memory/memory.stat", "total_inactive_file 500\n");
  EXPECT_EQ(available_host_memory(root_), 3000);
}

} // namespace
} // namespace dt::offload
