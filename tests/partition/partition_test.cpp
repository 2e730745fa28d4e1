#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <random>
#include <thread>

#include "partition/coordinator.h"
#include "partition/layout.h"
#include "partition/sequencer.h"

namespace dt::partition {
namespace {

using namespace std::chrono_literals;
using Kind = Note::Kind;

TEST(Layout, PlacesEveryParameterOnceAndAligned) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<std::int64_t> numels(random() % 30);
    for (std::int64_t& numel : numels) {
      numel = static_cast<std::int64_t>(random() % (random() % 4 == 0 ? 20000 : 600));
    }
    const auto target = static_cast<std::int64_t>(1 + (random() % 8000));
    const auto ranks = static_cast<int>(1 + (random() % 7));
    std::size_t next = 0;
    for (const BucketLayout& bucket : lay_out(numels, target, ranks)) {
      EXPECT_EQ(bucket.first_parameter, next);
      std::int64_t end = 0;
      for (const Range& range : bucket.parameters) {
        EXPECT_EQ(range.begin % kAlignment, 0);
        EXPECT_GE(range.begin, end);
        EXPECT_EQ(range.size(), numels.at(next++));
        end = range.end;
      }
      const std::int64_t largest = std::ranges::max(bucket.parameters, {}, &Range::size).size();
      EXPECT_LE(end, std::max(target, largest + (target / 16)));
      EXPECT_GE(bucket.numel, end);
      EXPECT_LE(bucket.numel, end + (kAlignment * ranks));
      EXPECT_EQ(shard_of(bucket.numel, ranks - 1, ranks).size() * ranks, bucket.numel);
      EXPECT_EQ(shard_of(bucket.numel, ranks - 1, ranks).begin % kAlignment, 0);
    }
    EXPECT_EQ(next, numels.size());
  }
}

TEST(Layout, ABiasTravelsWithItsLargeWeight) {
  const auto buckets = lay_out(std::vector<std::int64_t>{20480, 256, 20480, 256}, 8192, 1);
  ASSERT_EQ(buckets.size(), 2U);
  EXPECT_EQ(buckets[1].first_parameter, 2U);
}

class TwoRankCoordinator : public ::testing::Test {
 protected:
  void hear(int rank, const Note& note) { coordinator_.hear(rank, Note::decode(note.encode()), now_); }
  std::optional<Kind> next() {
    const auto note = coordinator_.next(now_);
    return note ? std::optional(note->kind) : std::nullopt;
  }

  Coordinator coordinator_{2, 10ms};
  Coordinator::Clock::time_point now_;
};

TEST_F(TwoRankCoordinator, AGatherWaitsForAllAndALateWishIsAnsweredByIt) {
  hear(0, {Kind::Want, 7, 0});
  now_ += 1h;
  EXPECT_EQ(next(), std::nullopt);
  hear(0, {Kind::Need, 7, 0});
  EXPECT_EQ(next(), std::nullopt);
  now_ += 10ms;
  EXPECT_EQ(next(), Kind::RunKeyed);

  hear(1, {Kind::Need, 7, 0}); // It crossed the announcement.
  now_ += 1h;
  EXPECT_EQ(next(), std::nullopt);
  hear(0, {Kind::Want, 7, 1});
  hear(1, {Kind::Want, 7, 1});
  EXPECT_EQ(next(), Kind::RunKeyed);
}

TEST_F(TwoRankCoordinator, AParkedRankServesAtOnceUntilItsJointTaskRuns) {
  hear(1, {.kind = Kind::Join, .text = "a barrier"});
  hear(1, {.kind = Kind::Parked, .count = 1});
  hear(0, {Kind::Want, 1, 0});
  EXPECT_EQ(next(), Kind::RunKeyed);
  hear(0, {.kind = Kind::Join, .text = "a barrier"});
  hear(0, {Kind::Want, 2, 0});
  EXPECT_EQ(next(), Kind::RunJoint);
  EXPECT_EQ(next(), std::nullopt);
}

TEST_F(TwoRankCoordinator, AWithdrawnWishNeverRuns) {
  hear(0, {Kind::Want, 1, 0});
  hear(0, {Kind::Withdraw, 1, 0});
  hear(1, {Kind::Want, 1, 0});
  EXPECT_EQ(next(), std::nullopt);
}

TEST_F(TwoRankCoordinator, ATentativeTaskRunsWithItsLikeAndGivesWayToAnother) {
  hear(0, {.kind = Kind::Join, .key = 1, .text = "backward"});
  hear(1, {.kind = Kind::Join, .text = "backward"});
  EXPECT_EQ(next(), Kind::RunJoint);
  hear(0, {.kind = Kind::Join, .key = 1, .text = "backward"});
  hear(1, {.kind = Kind::Join, .text = "a save"});
  EXPECT_EQ(next(), Kind::DropTentative);
  EXPECT_EQ(next(), std::nullopt);
  hear(0, {.kind = Kind::Join, .text = "a save"});
  EXPECT_EQ(next(), Kind::RunJoint);
}

// Each task is a real collective that checks that every rank is in the same one.
TEST(Sequencer, RanksThatAskAtRandomRunTheSameTasksInTheSameOrder) {
  comm::World world;
  int mismatches = 0;
  const auto meet = [&](std::int64_t key) {
    std::array values{static_cast<double>(key), -static_cast<double>(key)};
    world.all_reduce(values, comm::Combine::Max);
    mismatches += values[0] == -values[1] ? 0 : 1;
  };
  Sequencer sequencer(world, {.serve = meet});
  std::mt19937 random(world.rank());
  std::array<Sequencer::Ticket, 4> open;
  int answered = 0;
  int expected = 0;
  for (int round = 0; round < 200; ++round) {
    const std::size_t key = random() % open.size();
    if (random() % 2 == 0 && sequencer.withdraw(open.at(key))) {
      --expected;
    } else {
      sequencer.wait(open.at(key));
    }
    ++expected;
    open.at(key) = sequencer.ask(static_cast<std::int64_t>(key), [&, key] {
      meet(static_cast<std::int64_t>(key));
      ++answered;
    });
    if (round % 10 == 0) {
      sequencer.together("a round", [&] { meet(100 + round); });
    }
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 200));
  }
  for (const Sequencer::Ticket& ticket : open) {
    sequencer.wait(ticket);
  }
  sequencer.finish();
  EXPECT_EQ(mismatches, 0);
  EXPECT_EQ(answered, expected);
}

} // namespace
} // namespace dt::partition
