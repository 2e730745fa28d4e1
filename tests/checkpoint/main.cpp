#include <gtest/gtest.h>

#include "simulator/simulator.h"
#include "tests/runtime/support.h"

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  if (dt::testing::accelerator() == dt::DeviceKind::Sim) {
    dt::sim::install(); // It must precede the first backward, which may be a CPU test's.
  }
  return RUN_ALL_TESTS();
}
