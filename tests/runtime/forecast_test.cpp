#include "runtime/paging/forecast.h"

#include <gtest/gtest.h>

namespace dt::runtime {
namespace {

/// Records the events, and returns how many of them were not the one foretold.
int surprises(Forecast& forecast, const std::vector<int>& events) {
  int count = 0;
  for (const int event : events) {
    count += !forecast.future().empty() && forecast.future().front() == event ? 0 : 1;
    forecast.record(event);
  }
  return count;
}

/// Two micro-batches of forward, then backward with each pair of buckets recomputed, then the step's mark.
std::vector<int> training_step() {
  std::vector<int> events;
  for (int micro_batch = 0; micro_batch < 2; ++micro_batch) {
    events.insert(events.end(), {0, 1, 2, 3, 4, 5, /**/ 4, 5, 4, /**/ 2, 3, 2, /**/ 0, 1});
  }
  events.push_back(-1);
  return events;
}

TEST(Forecast, KnowsAStepFromItsThirdTimeAndFindsItAgainAfterAValidation) {
  Forecast forecast;
  surprises(forecast, training_step());
  surprises(forecast, training_step());
  EXPECT_EQ(surprises(forecast, training_step()), 0);
  EXPECT_EQ(forecast.distance(3), 3);
  EXPECT_EQ(forecast.distance(9), std::nullopt);

  int in_validation = 0;
  for (int pass = 0; pass < 20; ++pass) {
    in_validation += surprises(forecast, {0, 1, 2, 3, 4, 5});
  }
  EXPECT_LE(in_validation, 3);
  EXPECT_LE(surprises(forecast, training_step()), 3);
  EXPECT_LE(surprises(forecast, training_step()), 1);
}

TEST(Forecast, KeepsItsPlaceWhenItForgetsOldHistory) {
  Forecast forecast;
  const std::vector<int> step = training_step();
  surprises(forecast, step);
  surprises(forecast, step);
  int total = 0;
  for (int index = 0; index < 20'000; ++index) {
    total += surprises(forecast, step);
  }
  EXPECT_EQ(total, 0);
  EXPECT_EQ(forecast.distance(5), 5);
}

} // namespace
} // namespace dt::runtime
