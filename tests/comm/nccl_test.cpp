// The NCCL back end when things go wrong, and the rules of the stand-in that it runs against.

#include <ATen/ops/full.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <thread>

#include "comm/backoff.h"
#include "comm/communicator.h"
#include "comm/nccl/probe.h"
#include "simulator/simulator.h"
#include "tests/comm/nccl_stand_in.h"
#include "tests/comm/several_ranks.h"

namespace dt::comm {
namespace {

using namespace std::chrono_literals;
namespace stand_in = nccl_stand_in;
using stand_in::Fault;
using testing::AllOf;
using testing::HasSubstr;
using testing::Not;
using testing::StartsWith;
using testing::ThrowsMessage;

constexpr const char* kP2p = "NCCL_P2P_DISABLE";

class Nccl : public SeveralRanks {
 protected:
  void SetUp() override {
    SeveralRanks::SetUp();
    unsetenv(kP2p);
  }

  void TearDown() override {
    unsetenv(kP2p);
    EXPECT_EQ(stand_in::counts().live, 0);
  }

  std::unique_ptr<Communicator> connect_with(const stand_in::Options& options) {
    EXPECT_TRUE(stand_in::install(options));
    return connect(world, device);
  }

  [[nodiscard]] at::Tensor own_ranks() const {
    return at::full({world.size()}, world.rank(), at::TensorOptions(at::kFloat).device(device));
  }

  void expect_works(Communicator& communicator) const {
    const at::Tensor buffer = own_ranks();
    communicator.all_gather(buffer);
    for (int r = 0; r < world.size(); ++r) {
      EXPECT_EQ(buffer.cpu()[r].item<int>(), r);
    }
  }

  const at::Device device = sim::install();
};

TEST_F(Nccl, EndsInOrder) {
  expect_works(*connect_with({}));
  EXPECT_EQ(stand_in::counts().destroyed, 1);
  EXPECT_EQ(stand_in::counts().aborted, 0);
}

TEST_F(Nccl, DoesNotWaitForARankThatKeepsItsCommunicator) {
  auto communicator = connect_with({.timeouts = {.end = 200ms}});
  if (world.rank() != 0) {
    communicator.reset();
  }
  world.barrier();
  // The abort runs on a thread, which a busy machine may hold up past the timeout.
  while (world.rank() != 0 && stand_in::counts().live > 0) {
    std::this_thread::sleep_for(1ms);
  }
  EXPECT_EQ(stand_in::counts().aborted, world.rank() != 0 ? 1 : 0);
  communicator.reset();
  while (stand_in::counts().live > 0) {
    std::this_thread::sleep_for(1ms);
  }
}

TEST_F(Nccl, AbortsWhenAnExceptionPasses) {
  const auto fail = [&] {
    const auto communicator = connect_with({});
    throw std::runtime_error("elsewhere");
  };
  EXPECT_THROW(fail(), std::runtime_error);
  EXPECT_EQ(stand_in::counts().aborted, 1);
}

TEST_F(Nccl, RanksThatShareACardUseMpi) {
  const auto communicator = connect_with({.fault = Fault::SharedCard});
  EXPECT_THAT(communicator->description(), AllOf(StartsWith("MPI"), HasSubstr("ranks 0 and 1 share a GPU")));
  expect_works(*communicator);
}

TEST_F(Nccl, AnAsynchronousErrorAbortsAndStays) {
  const auto communicator = connect_with({});
  communicator->check();
  stand_in::lose_connection();
  const auto names_the_cause = ThrowsMessage<std::runtime_error>(HasSubstr("the connection was closed"));
  EXPECT_THAT([&] { communicator->check(); }, names_the_cause);
  EXPECT_EQ(stand_in::counts().aborted, 1);
  EXPECT_THAT([&] { communicator->all_gather(own_ranks()); }, names_the_cause);
}

TEST_F(Nccl, AKernelThatNeverEndsIsAborted) {
  const auto communicator = connect_with({.timeouts = {.collective = 300ms}});
  stand_in::stall_device();
  const at::Tensor buffer = own_ranks();
  const auto poll = [&] {
    communicator->all_gather(buffer);
    for (const Backoff backoff; backoff.waited() < 60s; backoff.pause()) {
      communicator->check();
    }
  };
  EXPECT_THAT(poll, ThrowsMessage<std::runtime_error>(HasSubstr("all_gather did not finish in 0.3 s")));
  EXPECT_EQ(stand_in::counts().aborted, 1);
}

TEST_F(Nccl, ACallThatNoOtherRankJoinsIsAborted) {
  const auto communicator = connect_with({.timeouts = {.collective = 100ms}});
  if (world.rank() == 0) {
    const at::Tensor scratch =
        own_ranks().new_empty({communicator->scratch_bytes(world.size(), at::kFloat)}, at::kByte);
    EXPECT_THAT([&] { communicator->reduce_scatter(own_ranks(), scratch, 1); },
                ThrowsMessage<std::runtime_error>(HasSubstr("all_to_all did not finish in 0.1 s")));
    EXPECT_EQ(stand_in::counts().aborted, 1);
  } else {
    stand_in::lose_connection();
  }
  world.barrier();
}

TEST_F(Nccl, AStartThatHangsFallsBackToMpi) {
  const auto communicator = connect_with({.fault = Fault::StartHangs, .timeouts = {.start = 100ms}});
  EXPECT_THAT(communicator->description(), AllOf(StartsWith("MPI"), HasSubstr("start-up did not finish")));
  EXPECT_EQ(stand_in::counts().aborted, 1);
  expect_works(*communicator);
}

TEST_F(Nccl, WrongDataOnOneRankSendsAllToMpi) {
  const auto communicator = connect_with({.fault = Fault::Corrupts});
  EXPECT_THAT(communicator->description(), AllOf(StartsWith("MPI"), HasSubstr("rank 1: NCCL's all_gather delivered")));
  expect_works(*communicator);
}

TEST_F(Nccl, AWaitThatTheCallerForgetsIsARace) {
  const auto communicator = connect_with({});
  const at::Tensor buffer = own_ranks();
  const c10::impl::VirtualGuardImpl api(device.type());
  sim::RaceLog races;
  {
    const c10::StreamGuard guard(api.getStreamFromGlobalPool(device));
    communicator->all_gather(buffer);
    EXPECT_THAT(races.take(), testing::Contains(HasSubstr("ncclAllGather")));
    communicator->check();
  }
  buffer.neg_();
  EXPECT_THAT(races.take(), testing::Contains(HasSubstr("ncclAllGather")));
}

class Probe : public Nccl {
 protected:
  Probe() {
    if (world.rank() == 0) {
      std::filesystem::create_directory(folder);
    }
    world.barrier();
  }

  ~Probe() override {
    EXPECT_EQ(waitpid(-1, nullptr, WNOHANG), -1) << "a child is left";
    world.barrier();
    if (world.rank() == 0) {
      std::filesystem::remove_all(folder);
    }
  }

  [[nodiscard]] stand_in::Options probed(Fault fault) const {
    return {.fault = fault, .probe_command = stand_in::probe_command(fault, folder), .timeouts = {.self_test = 50ms}};
  }

  const std::filesystem::path folder =
      std::filesystem::temp_directory_path() / ("dt-probe-" + world.all_gather_text(std::to_string(getpid())).front());
};

TEST_F(Probe, LeavesWorkingCardsAlone) {
  const auto communicator = connect_with(probed(Fault::None));
  EXPECT_THAT(communicator->description(), testing::MatchesRegex("NCCL [0-9.]+"));
  EXPECT_EQ(std::getenv(kP2p), nullptr);
  expect_works(*communicator);
}

TEST_F(Probe, TurnsOffPeerAccessThatHangsOnceForTheProcess) {
  const auto expected = AllOf(StartsWith("NCCL"), HasSubstr("without peer access"), HasSubstr("did not finish"));
  const auto first = connect_with(probed(Fault::PeerAccessHangs));
  EXPECT_THAT(first->description(), expected);
  EXPECT_STREQ(std::getenv(kP2p), "1");
  expect_works(*first);
  EXPECT_THAT(connect(world, device)->description(), expected);
}

TEST_F(Probe, FallsBackToMpiIfTheProgramHasUsedNcclAlready) {
  if (world.size() > 2) {
    GTEST_SKIP() << "two ranks show it, in less time";
  }
  ASSERT_TRUE(stand_in::install(probed(Fault::PeerAccessHangs)));
  ncclUniqueId id{};
  ASSERT_EQ(ncclGetUniqueId(&id), ncclSuccess);
  const auto communicator = connect(world, device);
  EXPECT_THAT(communicator->description(), AllOf(StartsWith("MPI"), HasSubstr("in this process")));
  expect_works(*communicator);
}

TEST_F(Probe, FallsBackToMpiIfNothingHelps) {
  if (world.size() > 2) {
    GTEST_SKIP() << "two ranks show it, in less time";
  }
  const auto communicator = connect_with(probed(Fault::Corrupts));
  EXPECT_THAT(communicator->description(), AllOf(StartsWith("MPI"), HasSubstr("with and without peer access"),
                                                 HasSubstr("rank 1: NCCL's all_gather delivered wrong data")));
  EXPECT_EQ(std::getenv(kP2p), nullptr);
  EXPECT_EQ(stand_in::counts().launches, 0);
  expect_works(*communicator);
}

TEST_F(Probe, KeepsTheUsersOwnSetting) {
  if (world.size() > 2) {
    GTEST_SKIP() << "two ranks show it, in less time";
  }
  setenv(kP2p, "0", 1);
  EXPECT_THAT(connect_with(probed(Fault::PeerAccessHangs))->description(),
              AllOf(StartsWith("MPI"), HasSubstr("as you set it")));
  EXPECT_STREQ(std::getenv(kP2p), "0");
}

TEST_F(Probe, OneThatCannotRunDoesNotRuleOutNccl) {
  const auto description = [&](std::vector<std::string> command) {
    return connect_with({.probe_command = std::move(command)})->description();
  };
  const auto says = [](const char* reason) { return AllOf(StartsWith("NCCL"), HasSubstr(reason)); };
  EXPECT_THAT(description({}), says("dt_nccl_probe is not beside this program"));
  EXPECT_THAT(description({(folder / "missing").string()}), says("cannot start"));
  EXPECT_THAT(description({"/bin/false"}), says("ended without a word"));
  if (!std::filesystem::exists("/dev/nvidiactl") && !std::filesystem::exists("/dev/dxg")) {
    // The real one, which finds no GPU here.
    EXPECT_THAT(description(nccl::cuda_platform()->probe_command()), AllOf(says("not probed"), Not(says("probe "))));
  }
}

TEST_F(Probe, AChildThatNeverAnswersIsKilled) {
  const auto communicator = connect_with(
      {.probe_command = {"/bin/sleep", "1000"}, .timeouts = {.start = 500ms, .self_test = 50ms, .end = 2s}});
  EXPECT_THAT(communicator->description(), testing::AnyOf(HasSubstr("did not answer"), StartsWith("MPI")));
}

/// Calls the stand-in directly, as wrongly as each test needs.
class StandIn : public Nccl {
 protected:
  void SetUp() override {
    Nccl::SetUp();
    if (!IsSkipped()) {
      ASSERT_EQ(start(Fault::None), ncclSuccess);
    }
  }

  void TearDown() override {
    if (communicator != nullptr) {
      ncclCommAbort(communicator);
    }
    Nccl::TearDown();
  }

  ncclResult_t start(Fault fault) {
    EXPECT_TRUE(stand_in::install({.fault = fault}));
    ncclUniqueId id{};
    ncclGetUniqueId(&id);
    world.broadcast(std::as_writable_bytes(std::span(id.internal)), 0);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return settled(ncclCommInitRankConfig(&communicator, world.size(), id, world.rank(), &config));
  }

  [[nodiscard]] ncclResult_t settled(ncclResult_t state) const {
    for (const Backoff backoff; state == ncclInProgress; backoff.pause()) {
      ncclCommGetAsyncError(communicator, &state);
    }
    return state;
  }

  ncclResult_t gather(std::size_t count, ncclDataType_t type = ncclFloat32) const {
    return ncclAllGather(data + world.rank() * count, data, count, type, communicator, nullptr);
  }

  static void expect_refused(ncclResult_t result, const char* words) {
    EXPECT_NE(result, ncclSuccess);
    EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr(words));
  }

  ncclComm_t communicator = nullptr;
  const at::Tensor buffer = at::full({100}, 1, at::TensorOptions(at::kFloat).device(device));
  float* data = static_cast<float*>(buffer.data_ptr());
};

TEST_F(StandIn, RefusesDifferentCounts) {
  expect_refused(settled(gather(world.rank() == 0 ? 4 : 5)), "count or type");
}

TEST_F(StandIn, RefusesDifferentTypes) {
  expect_refused(settled(gather(4, world.rank() == 0 ? ncclFloat32 : ncclInt32)), "count or type");
}

TEST_F(StandIn, RefusesDifferentOrders) {
  expect_refused(settled(world.rank() == 1   ? ncclSend(data, 4, ncclFloat32, 0, communicator, nullptr)
                         : world.rank() == 0 ? gather(4)
                                             : gather(5)),
                 "differ in");
}

TEST_F(StandIn, RefusesSendsThatWaitForEachOtherOutsideAGroup) {
  if (world.rank() < 2) {
    expect_refused(settled(ncclSend(data, 4, ncclFloat32, 1 - world.rank(), communicator, nullptr)), "order");
  }
}

TEST_F(StandIn, RefusesAWrongOffsetInPlace) {
  expect_refused(ncclAllGather(data + 1, data, 4, ncclFloat32, communicator, nullptr), "overlap");
}

TEST_F(StandIn, RefusesHostMemoryAndOverruns) {
  std::vector<float> host(100);
  expect_refused(ncclAllGather(data, host.data(), 4, ncclFloat32, communicator, nullptr), "outside");
  expect_refused(gather(51), "outside");
}

TEST_F(StandIn, RefusesACallWhileTheLastIsInProgress) {
  EXPECT_EQ(gather(4), ncclInProgress);
  expect_refused(gather(4), "still in progress");
  expect_refused(ncclCommDestroy(communicator), "ncclCommFinalize");
}

TEST_F(StandIn, RefusesTwoRanksOnOneCard) {
  ncclCommAbort(communicator);
  EXPECT_EQ(start(Fault::SharedCard), world.rank() < 2 ? ncclInvalidUsage : ncclSuccess);
}

TEST_F(StandIn, EnqueuesLateSoThatAnEarlyEventOrdersNothing) {
  const c10::impl::VirtualGuardImpl api(device.type());
  const c10::Stream side = api.getStreamFromGlobalPool(device);
  for (const bool early : {false, true}) {
    api.synchronizeDevice(device.index());
    c10::Event done(device.type());
    const ncclResult_t result = gather(4);
    done.record(api.getStream(device));
    ASSERT_EQ(settled(result), ncclSuccess);
    if (!early) {
      done.record(api.getStream(device));
    }
    sim::RaceLog races;
    const c10::StreamGuard guard(side);
    done.block(side);
    buffer.neg_();
    EXPECT_EQ(races.take().empty(), !early);
  }
}

} // namespace
} // namespace dt::comm
