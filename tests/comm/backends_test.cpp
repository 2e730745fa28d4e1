#include <ATen/ops/full.h>
#include <gmock/gmock.h>
#include <sys/resource.h>

#include "comm/mpi_communicator.h"
#include "comm/shared_communicator.h"
#include "simulator/simulator.h"
#include "simulator/timing.h"
#include "tests/comm/conformance.h"
#include "tests/comm/nccl_stand_in.h"

namespace dt::comm {
namespace {

auto staged_through(std::int64_t bytes) {
  return [bytes](World& world, at::Device device) { return connect_mpi(world, device, {}, bytes); };
}

at::Device cpu(World& /*world*/) {
  return at::kCPU;
}

/// As under `ulimit -f 0`, which applies to files in memory too.
std::unique_ptr<Communicator> connect_without_sharing(World& world, at::Device device) {
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit none{0, usual.rlim_max};
  setrlimit(RLIMIT_FSIZE, &none);
  auto communicator = connect(world, device);
  setrlimit(RLIMIT_FSIZE, &usual);
  return communicator;
}

const std::vector<Backend> kBackends{
    {.name = "SharedMemory", .prepare = cpu, .transport = "shared memory", .huge = true},
    {.name = "SharedMemoryInManyRounds",
     .prepare = cpu,
     .transport = "shared memory",
     .connect =
         [](World& world, at::Device device) {
           return world.size() > 1 ? connect_shared(world, 200) : connect(world, device);
         }},
    {.name = "CpuWhereSharingFails",
     .prepare = cpu,
     .transport = "MPI",
     .connect = connect_without_sharing,
     .huge = true},
    {.name = "Staged",
     .prepare = [](World&) { return sim::install(); },
     .transport = "MPI through pinned",
     .connect = staged_through(1 << 20)},
    {.name = "StagedInManyRounds",
     .prepare = [](World&) { return sim::install(); },
     .transport = "MPI through pinned",
     .connect = staged_through(10'001)},
    {.name = "StagedWherePinningFails",
     .prepare = [](World&) { return sim::install({.pinned_capacity = 0}); },
     .transport = "MPI through pageable",
     .connect = staged_through(10'001)},
    {.name = "NcclStandIn",
     .prepare = [](World&) { return nccl_stand_in::install() ? std::optional(sim::install()) : std::nullopt; },
     .needs = "a build with NCCL's header",
     .transport = "NCCL"},
};

INSTANTIATE_TEST_SUITE_P(, Conformance, testing::ValuesIn(kBackends), testing::PrintToStringParamName());

TEST(Staged, PinsOnceAndCopiesOnlyWhatMustCross) {
  World world;
  const at::Device device = sim::install();
  const auto communicator = connect_mpi(world, device, {}, 10'001);
  const std::int64_t slice = 20'000;
  const at::Tensor buffer = at::full({slice * world.size()}, 1, at::TensorOptions(at::kByte).device(device));
  sim::reset_counters();
  communicator->all_gather(buffer);
  const sim::Counters counters = sim::counters();
  EXPECT_EQ(counters.pinned_allocations, 0);
  EXPECT_EQ(counters.pageable_copies, 0);
  EXPECT_EQ(counters.downloaded_bytes, world.size() > 1 ? slice : 0);
  EXPECT_EQ(counters.uploaded_bytes, slice * (world.size() - 1));
}

TEST(Rehearsal, CostsTheUploadsOfTheOtherRanksSlicesAndWaitsForNothing) {
  World world = World::rehearsal(4, 2);
  const at::Device device = sim::install({.shapes_only = true});
  {
    const auto communicator = connect(world, device);
    const std::int64_t slice = std::int64_t{1} << 30;
    const at::Tensor buffer = at::full({slice * 4}, 1, at::TensorOptions(at::kByte).device(device));
    sim::reset_counters();
    communicator->all_gather(buffer);
    EXPECT_EQ(sim::counters().uploaded_bytes, slice * 3);
    EXPECT_EQ(sim::counters().downloaded_bytes, 0);
    EXPECT_EQ(sim::counters().pageable_copies, 0);
  }
  sim::install();
}

TEST(Rehearsal, TakesTheSlowerOfLinkAndNetwork) {
  const at::Device device = sim::install({.shapes_only = true});
  const auto seconds_of_sum = [&](int ranks, int local_ranks, bool in_rank_order) {
    World world = World::rehearsal(ranks, local_ranks);
    const auto communicator = connect(world, device);
    communicator->choose_order(in_rank_order);
    const auto on_device = at::TensorOptions(device);
    const at::Tensor buffer = at::full({320'000'000}, 1, on_device.dtype(at::kBFloat16));
    const at::Tensor scratch =
        at::full({communicator->scratch_bytes(buffer.numel(), at::kBFloat16)}, 1, on_device.dtype(at::kByte));
    sim::reset_counters();
    communicator->reduce_scatter(buffer, scratch, 1);
    return sim::counters().busy_seconds.at(0);
  };
  constexpr double kKernels = 0.004;
  EXPECT_NEAR(seconds_of_sum(8, 8, false), 0.64 * 7 / 8 / 25, kKernels);
  EXPECT_NEAR(seconds_of_sum(64, 8, true), 8 * 0.64 * 56 / 64 / 10, kKernels);
  EXPECT_NEAR(seconds_of_sum(64, 8, false), 1.28 * 63 / 64 / 10, kKernels);
  EXPECT_NEAR(seconds_of_sum(8, 1, false), 0.64 * 7 / 8 / 10, kKernels); // Here NCCL's own sum would move more.
  sim::install();
}

TEST(Rehearsal, IsRankZeroAmongRanksThatDoTheSame) {
  World world = World::rehearsal(4, 2);
  EXPECT_EQ(world.rank(), 0);
  EXPECT_THAT(world.local_ranks(), testing::ElementsAre(0, 1));
  std::vector<double> values{1.5, -2};
  world.all_reduce(values, Combine::Sum);
  EXPECT_THAT(values, testing::ElementsAre(6, -8));
  world.broadcast(std::as_writable_bytes(std::span(values)), 3);
  EXPECT_THAT(values, testing::ElementsAre(6, -8));
  EXPECT_EQ(world.all_gather_text("same"), std::vector<std::string>(4, "same"));
}

TEST(Connect, RefusesRanksOnDifferentKindsOfDevice) {
  World world;
  if (world.size() == 1) {
    GTEST_SKIP() << "needs two ranks or more";
  }
  const at::Device simulated = sim::install();
  EXPECT_THAT([&] { return connect(world, world.rank() == 1 ? simulated : at::kCPU); },
              testing::ThrowsMessage<std::runtime_error>(testing::HasSubstr("rank 0 runs on cpu, but rank 1 on sim")));
}

} // namespace
} // namespace dt::comm
