// How a transfer through shared memory waits and fails. The conformance suite checks what it moves.

#include "comm/ring.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <stdexcept>
#include <thread>

#include "tests/comm/several_ranks.h"

namespace dt::comm {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

class SharedRing : public SeveralRanks {
 protected:
  static constexpr std::size_t kBytes = 64'000;

  void SetUp() override {
    SeveralRanks::SetUp();
    if (!IsSkipped()) {
      ring = Ring::open(world, 256);
      ASSERT_NE(ring, nullptr);
    }
  }

  /// Rank 1 calls `midway` once, in the middle of the transfer.
  void exchange(const std::function<void()>& midway = [] {}, std::size_t bytes = kBytes) {
    ring->circulate(
        World::Transfer::Exchange, bytes, [](int, std::size_t, std::span<std::byte>) {},
        [&](std::size_t offset, std::size_t, std::span<const void*>) {
          if (world.rank() == 1 && offset == kBytes / 2) {
            midway();
          }
        });
  }

  std::unique_ptr<Ring> ring;
};

TEST_F(SharedRing, WaitsAsleepForARankThatPauses) {
  EXPECT_LT(processor_seconds([&] { exchange([] { std::this_thread::sleep_for(600ms); }); }), 0.3);
}

TEST_F(SharedRing, DisagreementIsAnErrorOnEveryRank) {
  EXPECT_THAT([&] { exchange([] {}, world.rank() == 0 ? 100 : 200); },
              ThrowsMessage<std::logic_error>(AllOf(HasSubstr("of 100 bytes"), HasSubstr("of 200 bytes"))));
}

TEST_F(SharedRing, ARankThatFailsMidwayIsNotWaitedFor) {
  const auto fail = [&] { exchange([] { throw std::domain_error("lost"); }); };
  if (world.rank() == 1) {
    EXPECT_THROW(fail(), std::domain_error);
  } else {
    EXPECT_THAT(fail, ThrowsMessage<PeerFailure>(HasSubstr("left in the middle")));
  }
}

TEST_F(SharedRing, ARankThatHasDoneItsPartMayLeaveAtOnce) {
  std::size_t taken = 0;
  ring->circulate(
      World::Transfer::Gather, kBytes, [](int, std::size_t, std::span<std::byte>) {},
      [&](std::size_t offset, std::size_t bytes, std::span<const void*>) {
        taken += bytes;
        if (world.rank() == 1 && offset + 1000 > kBytes) {
          std::this_thread::sleep_for(20ms);
        }
      });
  ring.reset();
  EXPECT_EQ(taken, kBytes);
}

} // namespace
} // namespace dt::comm
