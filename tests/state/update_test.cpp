// Updates that stream through the device or run during backward, and Adafactor without masters.

#include <dt/checkpoint.h>
#include <dt/errors.h>
#include <dt/interop.h>
#include <dt/recompute.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <limits>

#include "simulator/timing.h"
#include "tests/runtime/models.h"

namespace dt::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr int kStepsTaken = 4;
const Adafactor kRoundingAdafactor{.lr = 1e-2, .weight_decay = 0.1, .state = StateType::Fp32Sr};

/// The first layer is used again at the end, and the others are recomputed.
struct Looped : Stack {
  using Stack::Stack;

  at::Tensor loss(std::int64_t seed) {
    at::Tensor x = layers[0](input(seed));
    for (std::size_t index = 1; index < layers.size(); ++index) {
      const auto block = [&layer = layers[index]](const std::vector<at::Tensor>& inputs) {
        return std::vector{inputs[0] + layer(inputs[0]).tanh().mul(0.3)};
      };
      x = recompute(block, {x})[0];
    }
    return layers[0](x).to(at::kFloat).square().mean().div(64); // So that fp16's first loss scale fits.
  }
};

struct Trained {
  at::Tensor weights;
  std::vector<double> norms;
  MemoryReport memory;
};

Trained train(const Config& config, const OptimizerOptions& options, Looped model = Looped(),
              std::optional<double> max_norm = {}, int steps = kStepsTaken) {
  Engine engine(config);
  Optimizer optimizer = engine.prepare(model, options);
  optimizer.set_max_grad_norm(max_norm);
  Trained trained;
  for (int batch = 0; std::ssize(trained.norms) < steps; ++batch) {
    engine.backward(model.loss(batch));
    if (const auto result = optimizer.step()) {
      EXPECT_FALSE(result->skipped);
      trained.norms.push_back(result->grad_norm);
      optimizer.options().lr *= 0.9;
    }
    optimizer.zero_grad();
  }
  trained.weights = flat(model, &engine);
  trained.memory = engine.memory();
  return trained;
}

Config in_bf16(Config config = paging_config()) {
  config.mixed_precision = Precision::Bf16;
  return config;
}

Config with_state_on_device(Config config) {
  config.offload_optimizer_device = Offload::None;
  return config;
}

Config streaming(Config config, double share = 1) {
  config.device_update_share = share;
  return config;
}

Config in_backward(Config config) {
  config.update_in_backward = true;
  return config;
}

auto refusal(const char* words) {
  return ThrowsMessage<InputError>(HasSubstr(words));
}

TEST(StreamedUpdate, EqualsThatOfStateWhichStaysOnTheDevice) {
  for (const auto& [state, precision] :
       {std::pair(StateType::Fp32, Precision::Bf16), std::pair(StateType::Fp32, Precision::Fp16),
        std::pair(StateType::Fp32, Precision::Fp32), std::pair(StateType::EightBit, Precision::Bf16),
        std::pair(StateType::EightBitSr, Precision::Bf16)}) {
    Config config = paging_config();
    config.mixed_precision = precision;
    config.bucket_size = 9000;
    config.gradient_accumulation_steps = state == StateType::Fp32 ? 2 : 1;
    const at::Tensor expected = train(with_state_on_device(config), {.state = state}).weights;
    EXPECT_TRUE(train(streaming(config), {.state = state}).weights.equal(expected)) << describe(config);
    config.offload_param_device = Offload::None;
    EXPECT_TRUE(train(streaming(config), {.state = state}).weights.equal(expected)) << describe(config);
  }
}

TEST(StreamedUpdate, SharesAClippedStepWithTheHost) {
  constexpr double kMaxNorm = 1e-3;
  Looped plain;
  std::vector<at::Tensor> means;
  std::vector<at::Tensor> squares;
  for (const at::Tensor& parameter : plain.parameters()) {
    means.push_back(at::zeros_like(parameter));
    squares.push_back(at::zeros_like(parameter));
  }
  // A large epsilon makes the step depend on the gradient's scale, and so on the clipping.
  AdamW options{.eps = 1e-5};
  for (int step = 1; step <= kStepsTaken; ++step, options.lr *= 0.9) {
    plain.zero_grad();
    plain.loss(step - 1).backward();
    double sum = 0;
    for (const at::Tensor& parameter : plain.parameters()) {
      sum += parameter.grad().square().sum().item<double>();
    }
    ASSERT_GT(std::sqrt(sum), 2 * kMaxNorm);
    for (std::size_t index = 0; index < means.size(); ++index) {
      const at::Tensor parameter = plain.parameters()[index];
      const at::Tensor gradient = parameter.grad() * (kMaxNorm / (std::sqrt(sum) + 1e-6));
      const at::Tensor mean = means[index].lerp_(gradient, 0.1) / (1 - std::pow(0.9, step));
      const at::Tensor square = squares[index].lerp_(gradient.square(), 0.001) / (1 - std::pow(0.999, step));
      parameter.detach().mul_(1 - (options.lr * 1e-2)).sub_(mean / (square.sqrt() + options.eps), options.lr);
    }
  }
  const Trained shared = train(streaming(paging_config(), 0.5), {.eps = 1e-5}, Looped(), kMaxNorm);
  EXPECT_LT(largest_difference(shared.weights, flat(plain)), 1e-6);
}

TEST(StreamedUpdate, MovesItsShareAndNoWeightsThatAreOnTheDevice) {
  if (ranks() > 1 || accelerator() != DeviceKind::Sim) {
    GTEST_SKIP() << "it counts the transfers of one simulated GPU";
  }
  constexpr std::int64_t kElements = 10 * (1024 + 256);
  for (const double share : {0.5, 1.0}) {
    Config config = streaming(paging_config(), share);
    config.bucket_size = 4 * kElements / 10;
    config.offload_param_device = Offload::None;
    Engine engine(config);
    Stack model;
    Optimizer optimizer = engine.prepare(model, {});
    engine.backward(model.loss());
    const sim::Counters before = sim::counters();
    optimizer.step();
    // The gradient and two moments go up, and the weights and the moments come down.
    EXPECT_EQ(sim::counters().uploaded_bytes - before.uploaded_bytes, share * 12 * kElements);
    EXPECT_EQ(sim::counters().downloaded_bytes - before.downloaded_bytes, share * 12 * kElements);
  }
}

TEST(StreamedUpdate, TakesALargeParameterInPieces) {
  if (ranks() > 1) {
    GTEST_SKIP() << "pieces are cut from a rank's shard, whatever its size";
  }
  const auto weights = [](const Config& config) {
    return train(config, {.state = StateType::EightBitSr}, Looped(1, 2060), {}, 2).weights;
  };
  EXPECT_TRUE(weights(streaming(in_bf16())).equal(weights(with_state_on_device(in_bf16()))));
}

TEST(StreamedUpdate, IsRefusedWhereNothingCouldStream) {
  EXPECT_THAT([] { const Engine engine(streaming(with_state_on_device(paging_config()))); },
              refusal("--offload_optimizer_device cpu"));
  EXPECT_THAT([] { const Engine engine(streaming(paging_config(), 1.5)); }, refusal("from 0 to 1"));
  EXPECT_THAT([] { train(streaming(paging_config()), Adafactor()); }, refusal("only AdamW's"));
}

TEST(GradientQueue, TakesWhatItIsAllowedAndChangesNoSum) {
  Config config = in_bf16();
  config.gradient_accumulation_steps = 3;
  const Trained usual = train(config, {}, Looped(12, 96));
  config.gradient_queue = 100 * kMiB;
  const Trained queued = train(config, {}, Looped(12, 96));
  EXPECT_TRUE(queued.weights.equal(usual.weights));
  // Gradients in bf16 take half of their sums' memory, which is counted in whole pages.
  const std::int64_t bytes = queued.memory.host.at("transfer buffers");
  EXPECT_GT(bytes, 2 * usual.memory.host.at("transfer buffers"));
  EXPECT_LE(bytes, queued.memory.host.at("gradients") / 2);
}

TEST(RoundingAdafactor, RoundsTheExactStepWithoutBiasOnAnyLayout) {
  // This step is far below half of most weights' last place, so rounding to nearest would lose it.
  Adafactor options{.lr = 2e-5};
  const at::Tensor start = flat(Looped(2, 200)).to(at::kBFloat16).to(at::kFloat);
  const auto after_a_step = [&](const Config& config) {
    Looped model(2, 200);
    model.to(at::kBFloat16);
    return train(config, options, model, {}, 1);
  };
  const Trained exact = after_a_step(in_bf16());
  options.state = StateType::Fp32Sr;
  const Trained rounded = after_a_step(in_bf16());

  const at::Tensor below = exact.weights.view(at::kInt).bitwise_and(-65536);
  const at::Tensor places = rounded.weights.view(at::kInt).sub(below);
  EXPECT_TRUE(places.eq(0).logical_or(places.eq(65536)).all().item<bool>());
  const at::Tensor step = exact.weights - start;
  EXPECT_NEAR((rounded.weights - start).dot(step).div(step.dot(step)).item<double>(), 1, 0.05);
  EXPECT_LT(rounded.memory.host.at("optimizer state"), exact.memory.host.at("optimizer state") / 4);

  Config other = with_state_on_device(in_bf16());
  other.zero_stage = 0;
  other.bucket_size = kMiB;
  EXPECT_LT(after_a_step(other).weights.ne(rounded.weights).sum().item<int>(), 8);
}

TEST(RoundingAdafactor, IsRefusedForFp16AndForOtherRules) {
  Config config = paging_config();
  config.mixed_precision = Precision::Fp16;
  EXPECT_THAT([&] { train(config, kRoundingAdafactor); }, refusal("--mixed_precision bf16"));
  EXPECT_THAT([] { train(in_bf16(), {.state = StateType::Fp32Sr}); }, refusal("only Adafactor"));
}

TEST(SeveralRanks, CannotUpdateInBackward) {
  if (ranks() == 1) {
    GTEST_SKIP() << "one rank can";
  }
  EXPECT_THAT([] { const Engine engine(in_backward(paging_config())); }, refusal("works on one rank"));
}

class UpdateInBackward : public ::testing::Test {
 protected:
  void SetUp() override {
    if (ranks() > 1) {
      GTEST_SKIP() << "it works on one rank";
    }
    fs::create_directories(folder_);
  }
  void TearDown() override { fs::remove_all(folder_); }

  fs::path folder_ = fs::current_path() / ("update-test-" + std::to_string(::getpid()));
};

TEST_F(UpdateInBackward, EqualsTheOrdinaryStepAndKeepsNoGradients) {
  std::vector<Config> configs{in_bf16(), with_state_on_device(in_bf16()), with_state_on_device(paging_config())};
  configs.emplace_back(in_bf16()).device = DeviceKind::Cpu;
  configs.emplace_back(with_state_on_device(in_bf16())).offload_param_device = Offload::None;
  Config& on_disk = configs.emplace_back(in_bf16());
  on_disk.offload_optimizer_device = on_disk.offload_param_device = Offload::Nvme;
  on_disk.nvme_path = folder_;
  configs.push_back(streaming(in_bf16()));
  configs.emplace_back(streaming(in_bf16())).offload_param_device = Offload::None;
  configs.push_back(configs.back());
  configs.back().bucket_size = kMiB; // A step then leaves a part of the ring unused.
  for (const Config& config : configs) {
    for (const OptimizerOptions& options :
         std::vector<OptimizerOptions>{{}, {.state = StateType::EightBitSr}, Adafactor(), kRoundingAdafactor}) {
      if (config.device_update_share && options.rule == Adafactor::kRule) {
        continue;
      }
      const Trained ordinary = train(config, options);
      const Trained early = train(in_backward(config), options);
      EXPECT_TRUE(early.weights.equal(ordinary.weights)) << describe(config) << " " << options.rule;
      EXPECT_NEAR(early.norms.back() / ordinary.norms.back(), 1, 1e-6);
      EXPECT_EQ(ordinary.memory.host.count("gradients") + ordinary.memory.device.count("gradients"), 1);
      EXPECT_EQ(early.memory.host.count("gradients") + early.memory.device.count("gradients"), 0);
    }
  }
  const Trained ordinary = train(paging_config(), {});
  const Trained shared = train(in_backward(streaming(paging_config(), 0.5)), {});
  EXPECT_LT(largest_difference(shared.weights, ordinary.weights), 1e-5);
  EXPECT_NEAR(shared.norms.back() / ordinary.norms.back(), 1, 1e-5);
}

TEST_F(UpdateInBackward, SkipsAStepWhoseLossIsNotFinite) {
  for (const Config& config : {in_bf16(), streaming(in_bf16()), with_state_on_device(in_bf16())}) {
    Engine engine(in_backward(config));
    Looped model;
    Optimizer optimizer = engine.prepare(model, {});
    for (int step = 0; step < kStepsTaken; ++step, optimizer.options().lr *= 0.9) {
      engine.backward(model.loss(9).mul(std::numeric_limits<double>::infinity()));
      EXPECT_TRUE(optimizer.step().value_or(StepResult()).skipped);
      engine.backward(model.loss(step));
      optimizer.step();
    }
    const at::Tensor weights = flat(model, &engine);
    engine.release(model);
    EXPECT_TRUE(weights.equal(train(config, {}).weights)) << describe(config);
  }
}

TEST_F(UpdateInBackward, LeavesACheckpointInFlightAsItWasAndRecoversFromIt) {
  int saves = 0;
  for (const auto& [config, options] :
       {std::pair<Config, OptimizerOptions>(in_bf16(), kRoundingAdafactor),
        std::pair<Config, OptimizerOptions>(with_state_on_device(in_bf16()), kRoundingAdafactor),
        std::pair<Config, OptimizerOptions>(streaming(in_bf16(), 0.5), {})}) {
    const fs::path checkpoint = folder_ / std::to_string(saves++);
    Engine engine(in_backward(config));
    Looped model;
    Optimizer optimizer = engine.prepare(model, options);
    const auto step = [&](int seed) {
      engine.backward(model.loss(seed));
      optimizer.step();
    };
    step(0);
    PendingCheckpoint pending = save_checkpoint(engine, checkpoint);
    step(1);
    pending.wait();
    const at::Tensor expected = flat(model, &engine);

    engine.backward(model.loss(2).mul(0).sqrt()); // The root of zero has no finite slope.
    EXPECT_THAT([&] { optimizer.step(); }, ThrowsMessage<NonFiniteGradient>(HasSubstr("without --update_in_backward")));
    EXPECT_THAT([&] { save_checkpoint(engine, folder_ / "spoilt").wait(); }, refusal("Restore a checkpoint"));
    EXPECT_THAT([&] { step(2); }, refusal("Restore a checkpoint"));
    Checkpoint::open(engine, checkpoint).restore(engine);
    step(1);
    EXPECT_TRUE(flat(model, &engine).equal(expected)) << describe(config);
  }
}

TEST_F(UpdateInBackward, RefusesWeightsThatBackwardStillNeeds) {
  for (const DeviceKind device : {accelerator(), DeviceKind::Cpu}) {
    Config config = in_backward(paging_config());
    config.device = device;
    Engine engine(config);
    Stack model;
    Optimizer optimizer = engine.prepare(model, {});
    const at::Tensor early = model.layers[0](model.input()).mm(model.layers[9]->weight.detach());
    EXPECT_THAT([&] { engine.backward(model.forward(early).sum()); }, refusal("after it has updated them"));
    EXPECT_THAT([&] { optimizer.zero_grad(); }, refusal("Restore a checkpoint"));
    EXPECT_THAT([&] { optimizer.step(); }, refusal("Restore a checkpoint"));
  }
}

TEST_F(UpdateInBackward, RefusesAGradientThatTheGraphDidNotShow) {
  Engine engine(in_backward(paging_config()));
  Stack model;
  const Optimizer optimizer = engine.prepare(model, {});
  const at::Tensor hidden = model.layers[9]->weight.sum();
  const at::Tensor input = model.input().requires_grad_();
  const at::Tensor first = input.mul(2);
  first.register_hook([&](const at::Tensor& /*gradient*/) { hidden.backward(); });
  EXPECT_THAT([&] { engine.backward(model.forward(first).sum()); }, refusal("came after their update"));
}

TEST_F(UpdateInBackward, RefusesAllThatNeedsTheWholeGradient) {
  Config config = in_backward(paging_config());
  config.gradient_accumulation_steps = 2;
  EXPECT_THAT([&] { const Engine engine(config); }, refusal("--gradient_accumulation_steps 1"));
  config = in_backward(paging_config());
  config.mixed_precision = Precision::Fp16;
  EXPECT_THAT([&] { const Engine engine(config); }, refusal("--mixed_precision bf16"));
  EXPECT_THAT([] { train(in_backward(paging_config()), Prodigy()); }, refusal("choose AdamW or Adafactor"));

  Engine engine(in_backward(paging_config()));
  Stack model;
  Optimizer optimizer = engine.prepare(model, {});
  EXPECT_THAT([&] { optimizer.set_max_grad_norm(1); }, refusal("do not clip"));
  EXPECT_THAT([&] { interop::expose(optimizer); }, refusal("Leave the flag out for this script"));
  engine.backward(model.loss());
  EXPECT_THAT([&] { engine.clip_grad_norm(model.parameters(), 1); }, refusal("do not clip"));
  EXPECT_THAT([&] { engine.backward(model.loss()); }, refusal("each backward is a whole step"));
  EXPECT_THAT([&] { optimizer.zero_grad(); }, refusal("cannot discard"));
  const double norm = engine.clip_grad_norm(model.parameters(), std::numeric_limits<double>::infinity());
  EXPECT_EQ(optimizer.step().value_or(StepResult()).grad_norm, norm);
}

} // namespace
} // namespace dt::testing
