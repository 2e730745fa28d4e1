// Going on after memory ran out.

#include <gtest/gtest.h>

#include "tests/runtime/models.h"

namespace dt::testing {
namespace {

TEST(Recovery, AStepThatRanOutOfMemoryCanBeRepeated) {
  if (ranks() > 1) {
    GTEST_SKIP() << "several ranks stop instead";
  }
  enum class Failure : std::uint8_t { None, Forward, EarlyBackward, LateBackward };
  for (Config config : {paging_config(), placements(accelerator())[0]}) {
    config.gradient_accumulation_steps = 2;
    config.weight_cache.reset();
    const auto run = [&](Failure failure, int failing_batch) {
      Engine engine(config);
      Stack frozen(4);
      Stack model(8);
      engine.manage(frozen);
      Optimizer optimizer = engine.prepare(model, {});
      // The budget is the whole device: on a GPU, cuBLAS's workspaces alone can fill a small one.
      const std::int64_t too_many = 2 * engine.config().device_memory.value_or(0);
      const auto exhaust = [&](const at::Tensor& like) { at::empty({too_many}, like.options().dtype(at::kByte)); };
      const auto step = [&](Failure how) {
        for (int batch = 0; batch < 2; ++batch) {
          const Failure now = batch == failing_batch ? how : Failure::None;
          at::Tensor x = model.input(batch);
          for (std::size_t index = 0; index < model.layers.size(); ++index) {
            x = model.layers[index](x).tanh();
            if (now == Failure::Forward && index == 5) {
              exhaust(x);
            } else if ((now == Failure::EarlyBackward && index == 7) || (now == Failure::LateBackward && index == 2)) {
              x.register_hook(exhaust);
            }
          }
          engine.backward(frozen.forward(x).square().mean());
          EXPECT_EQ(optimizer.step().has_value(), batch == 1);
          engine.trim(); // With no failure before it, it discards nothing.
          optimizer.zero_grad();
        }
      };
      step(Failure::None);
      if (failure != Failure::None) {
        EXPECT_THROW(step(failure), c10::OutOfMemoryError);
        engine.trim();
        optimizer.zero_grad();
      }
      step(Failure::None);
      step(Failure::None);
      return flat(model, &engine);
    };
    const at::Tensor plain = run(Failure::None, 0);
    for (const Failure failure : {Failure::Forward, Failure::EarlyBackward, Failure::LateBackward}) {
      EXPECT_TRUE(run(failure, 0).equal(plain) && run(failure, 1).equal(plain)) << static_cast<int>(failure);
    }
  }
}

TEST(Recovery, AValidationAndATrimInMidStepLoseNoGradient) {
  const auto trained = [](bool validates) {
    Config config = paging_config();
    config.gradient_accumulation_steps = 2;
    Engine engine(config);
    Stack model;
    Optimizer optimizer = engine.prepare(model, {});
    for (int batch = 0; batch < 2; ++batch) {
      engine.backward(model.loss(batch));
      EXPECT_EQ(optimizer.step().has_value(), batch == 1);
      if (validates) {
        const torch::NoGradGuard no_grad;
        static_cast<void>(model.loss());
        engine.trim();
      }
      optimizer.zero_grad();
    }
    return flat(model, &engine);
  };
  EXPECT_TRUE(trained(true).equal(trained(false)));
}

} // namespace
} // namespace dt::testing
