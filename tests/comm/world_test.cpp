#include "comm/world.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <thread>

#include "comm/backoff.h"
#include "tests/comm/several_ranks.h"

namespace dt::comm {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// What rank `from` has for rank `to`. Any rank can work it out, so nothing has to move to check what did.
std::vector<std::byte> noise(int from, int to, std::size_t size) {
  std::mt19937 random(from * 100 + to);
  std::vector<std::byte> bytes(size);
  std::ranges::generate(bytes, [&] { return static_cast<std::byte>(random()); });
  return bytes;
}

template <class Part>
std::vector<std::byte> joined(int parts, Part part) {
  std::vector<std::byte> whole;
  for (int r = 0; r < parts; ++r) {
    std::ranges::copy(part(r), std::back_inserter(whole));
  }
  return whole;
}

void expect_bytes_move(World& world, std::size_t part) {
  SCOPED_TRACE(testing::Message() << part << " bytes a rank");
  const int me = world.rank();
  const int size = world.size();

  auto whole = joined(size, [&](int r) { return r == me ? noise(r, 0, part) : std::vector<std::byte>(part); });
  world.all_gather(whole);
  EXPECT_TRUE(whole == joined(size, [&](int r) { return noise(r, 0, part); }));

  world.exchange(whole, joined(size, [&](int r) { return noise(me, r, part); }));
  EXPECT_TRUE(whole == joined(size, [&](int r) { return noise(r, r == me ? 0 : me, part); }));

  for (int root = 0; root < size; ++root) {
    auto bytes = noise(me, 7, part);
    world.broadcast(bytes, root);
    EXPECT_TRUE(bytes == noise(root, 7, part));
  }
}

Message next_message(World& world) {
  for (const Backoff backoff;; backoff.pause()) {
    if (auto message = world.poll()) {
      return *message;
    }
  }
}

TEST(World, KnowsItsPlaceOnOneMachine) {
  const World world;
  const char* launched = std::getenv("OMPI_COMM_WORLD_SIZE");
  EXPECT_EQ(std::to_string(world.size()), launched != nullptr ? launched : "1");
  std::vector<int> all(world.size());
  std::iota(all.begin(), all.end(), 0);
  EXPECT_EQ(world.local_ranks(), all);
  EXPECT_EQ(world.local_rank(), world.rank());
  EXPECT_EQ(world.local_size(), world.size());
}

TEST(World, MovesBytesOfAnyLength) {
  World world;
  for (const std::size_t part : {0, 1, 2047, 2048, 2049, 100'003}) {
    expect_bytes_move(world, part);
  }
}

TEST(World, MovesLongBuffersInPieces) {
  constexpr std::size_t kPiece = 4 << 20;
  World world;
  for (const std::size_t part : {kPiece, kPiece + 1}) {
    expect_bytes_move(world, part);
  }
}

TEST(World, SumsInRankOrder) {
  World world;
  // In another order, the 1 survives.
  const std::vector<double> terms{1.0, 1e100, -1e100, 0.0};
  std::vector<double> values{terms.at(std::min(world.rank(), 3)), world.rank() + 1.0};
  world.all_reduce(values, Combine::Sum);
  EXPECT_EQ(values[0], std::accumulate(terms.begin(), terms.begin() + std::min(world.size(), 3), 0.0));
  EXPECT_EQ(values[1], world.size() * (world.size() + 1) / 2.0);
}

TEST(World, MaximumKeepsANanFromAnyRank) {
  World world;
  std::vector<double> values(world.size() + 1, -1.0 - world.rank());
  values[world.rank()] = std::numeric_limits<double>::quiet_NaN();
  world.all_reduce(values, Combine::Max);
  EXPECT_EQ(std::ranges::count_if(values, [](double value) { return std::isnan(value); }), world.size());
  EXPECT_EQ(values.back(), -1.0);
}

TEST(World, GathersTextsOfDifferentLengths) {
  World world;
  const auto text = [](int rank) { return std::string(static_cast<std::size_t>(rank) * 3000, '\0'); };
  const auto texts = world.all_gather_text(text(world.rank()));
  ASSERT_EQ(texts.size(), world.size());
  for (int r = 0; r < world.size(); ++r) {
    EXPECT_TRUE(texts[r] == text(r));
  }
}

TEST(World, MessagesArriveInOrderAndApartFromCollectives) {
  World world;
  EXPECT_FALSE(world.poll());
  world.barrier();
  constexpr int kCount = 200;
  const auto words = [](int from, int i) { return std::vector<std::int64_t>(i % 50 == 49 ? 5000 : i % 50, from + i); };
  for (int i = 0; i < kCount; ++i) {
    for (int to = 0; to < world.size(); ++to) {
      world.send(to, words(world.rank(), i));
    }
  }
  expect_bytes_move(world, 8);
  std::vector<int> seen(world.size());
  for (int i = 0; i < kCount * world.size(); ++i) {
    const Message message = next_message(world);
    EXPECT_TRUE(message.words == words(message.from, seen.at(message.from)++));
  }
  EXPECT_FALSE(world.poll());
  world.barrier();
}

TEST(World, ALaterWorldHearsNothingOfAnEarlierOne) {
  {
    World first;
    first.send((first.rank() + 1) % first.size(), std::vector<std::int64_t>{1});
  }
  World second;
  second.barrier();
  EXPECT_FALSE(second.poll());
}

TEST(World, TwoWorkAtOnceOnTwoThreads) {
  World first;
  World second;
  const auto work = [](World& world, std::size_t part) {
    for (int i = 0; i < 20; ++i) {
      expect_bytes_move(world, part + i);
    }
  };
  const std::jthread other([&] { work(second, 2040); });
  work(first, 9000);
}

TEST(World, RefusesBadArguments) {
  World world;
  std::vector<std::byte> bytes(world.size());
  EXPECT_THROW(world.broadcast(bytes, world.size()), std::invalid_argument);
  EXPECT_THROW(world.send(-1, {}), std::invalid_argument);
  EXPECT_THROW(world.exchange({}, bytes), std::invalid_argument);
  world.barrier();
}

TEST_F(SeveralRanks, ABarrierWaitsForTheLastRankAsleep) {
  world.barrier();
  if (world.rank() == 0) {
    std::this_thread::sleep_for(400ms);
    for (int to = 1; to < world.size(); ++to) {
      world.send(to, {});
    }
    world.barrier();
    return;
  }
  EXPECT_LT(processor_seconds([&] { world.barrier(); }), 0.2);
  EXPECT_TRUE(world.poll());
}

TEST_F(SeveralRanks, DisagreementIsAnErrorOnEveryRank) {
  std::vector<std::byte> bytes(world.rank() == 0 ? 10'000 : 20'000);
  EXPECT_THAT([&] { world.broadcast(bytes, 0); },
              ThrowsMessage<std::logic_error>(
                  AllOf(HasSubstr("rank 0 called broadcast from rank 0 of 10000 bytes"), HasSubstr("20000 bytes"))));
  EXPECT_THROW(world.barrier(), std::logic_error);
}

TEST_F(SeveralRanks, ARankThatLeavesIsNotWaitedFor) {
  if (world.rank() != 1) {
    EXPECT_THAT([&] { world.barrier(); }, ThrowsMessage<PeerFailure>(HasSubstr("rank 1 left")));
  }
}

} // namespace
} // namespace dt::comm
