#pragma once

#include <gtest/gtest.h>

#include <ctime>
#include <functional>

#include "comm/world.h"

namespace dt::comm {

class SeveralRanks : public testing::Test {
 protected:
  void SetUp() override {
    if (world.size() == 1) {
      GTEST_SKIP() << "needs two ranks or more";
    }
  }

  World world;
};

/// Tells a wait that sleeps from one that spins. A busy machine can only lower it.
inline double processor_seconds(const std::function<void()>& work) {
  const std::clock_t start = std::clock();
  work();
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

} // namespace dt::comm
