// The weights that wait in the memory of idle gradients. The simulated device throws at any race.

#include <dt/resident.h>
#include <gmock/gmock.h>

#include <list>

#include "simulator/timing.h"
#include "tests/runtime/models.h"

namespace dt::testing {
namespace {

constexpr int kTrainedLayers = 8;
constexpr int kFrozenLayers = 64;
constexpr std::int64_t kWidth = 32;
constexpr std::int64_t kLayerBytes = kWidth * kWidth * 4;

struct Outcome {
  at::Tensor weights;
  std::int64_t last_upload = 0;
};

/// A trained model feeds a frozen one. One step's backward is under a guard, one is thrown away, and one leaves the
/// frozen model out, whose weights are then still on their way.
Outcome train(Offload weights, int accumulation) {
  Config config = paging_config();
  config.offload_optimizer_device = Offload::None;
  config.offload_param_device = weights;
  config.gradient_accumulation_steps = accumulation;
  Engine engine(config);
  Stack trained(kTrainedLayers, kWidth, 1);
  Stack frozen(kFrozenLayers, kWidth, 2);
  Optimizer optimizer = engine.prepare(trained, {});
  engine.manage(frozen);
  for (int step = 0; step < 10; ++step) {
    if (accelerator() == DeviceKind::Sim) {
      sim::reset_counters();
    }
    const at::Tensor features = trained.forward(trained.input(step));
    const at::Tensor loss = (step == 6 ? features : frozen.forward(features)).square().mean();
    std::list<ResidentGuard> guards;
    for (int back = 1; step == 2 && back <= kTrainedLayers; ++back) {
      guards.emplace_back(frozen.layers[kFrozenLayers - back]->weight);
    }
    engine.backward(loss * accumulation);
    guards.clear();
    if (step == 3) {
      optimizer.zero_grad();
    } else {
      static_cast<void>(optimizer.step_now());
    }
  }
  const std::int64_t uploaded = accelerator() == DeviceKind::Sim ? sim::counters().uploaded_bytes : 0;
  return {flat(trained, &engine), uploaded};
}

TEST(LentGradients, SaveUploadsAndChangeNoBit) {
  const Outcome lent = train(Offload::Cpu, 1);
  EXPECT_TRUE(lent.weights.equal(train(Offload::None, 1).weights));
  if (accelerator() == DeviceKind::Sim && ranks() == 1) {
    // Gradients that may accumulate are never lent.
    EXPECT_LE(lent.last_upload, train(Offload::Cpu, 2).last_upload - (kTrainedLayers / 2 * kLayerBytes));
  }
}

} // namespace
} // namespace dt::testing
