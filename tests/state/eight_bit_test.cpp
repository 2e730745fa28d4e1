// 8-bit optimizer state, and the arrays of any state, in a real engine.

#include <dt/errors.h>
#include <gmock/gmock.h>

#include <array>
#include <future>
#include <iostream>
#include <utility>

#include "runtime/access.h"
#include "runtime/engine_impl.h"
#include "simulator/simulator.h"
#include "simulator/timing.h"
#include "tests/kernels/coded_reference.h"
#include "tests/runtime/models.h"

namespace dt::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr std::array kTypes{StateType::Fp32, StateType::EightBit, StateType::EightBitSr};
constexpr int kSteps = 5;

/// Values that every type holds, and whose mean over ranks is exact.
at::Tensor coarse(std::int64_t count, std::int64_t seed) {
  const at::Tensor octaves = seeded({count}, seed + 1000).mul(2).round().clamp(-4, 4);
  return seeded({count}, seed).mul(4).round().mul(octaves.sub(6).exp2());
}

std::vector<float> to_vector(const at::Tensor& values) {
  return {values.data_ptr<float>(), values.data_ptr<float>() + values.numel()};
}

/// Parameters whose gradients do not depend on them. One gets none in the second step.
struct Slopes : torch::nn::Module {
  explicit Slopes(const std::vector<std::int64_t>& sizes = {3000, 1, 256, 700, 5000, 255}) {
    for (const std::int64_t size : sizes) {
      weights.push_back(register_parameter(std::to_string(weights.size()), coarse(size, size)));
    }
  }

  static bool rests(std::size_t index, int step) { return index == 3 && step == 1; }
  [[nodiscard]] at::Tensor slope(std::size_t index, int step) const {
    return coarse(weights[index].numel(), (100 * step) + static_cast<std::int64_t>(index));
  }

  [[nodiscard]] at::Tensor loss(int step) const {
    std::vector<at::Tensor> terms;
    for (std::size_t index = 0; index < weights.size(); ++index) {
      if (!rests(index, step)) {
        terms.push_back(weights[index].to(at::kFloat).mul(slope(index, step).to(weights[index].device())).sum());
      }
    }
    return at::stack(terms).sum().div(64); // So that fp16's first loss scale fits.
  }

  std::vector<at::Tensor> weights;
};

at::Tensor reference(const Slopes& model, bool without_masters, int steps) {
  std::vector<double> all;
  for (std::size_t index = 0; index < model.weights.size(); ++index) {
    CodedReference parameter(to_vector(model.weights[index].detach()));
    offload::AdamWRun run{
        .gradient_factor = 1.0 / 64, .lr = 1e-3, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8, .weight_decay = 1e-2};
    for (int step = 0; step < steps; ++step) {
      if (!Slopes::rests(index, step)) {
        parameter.step(to_vector(model.slope(index, step)), run, without_masters);
        ++run.step;
      }
    }
    all.insert(all.end(), parameter.masters.begin(), parameter.masters.end());
  }
  return at::tensor(all);
}

void train(Engine& engine, Optimizer& optimizer, const Slopes& model, int first, int end) {
  for (int step = first; step < end; ++step) {
    do {
      engine.backward(model.loss(step));
    } while (!optimizer.step());
  }
}

at::Tensor trained(const Config& config, StateType type, Slopes model = Slopes(), int steps = kSteps) {
  Engine engine(config);
  Optimizer optimizer = engine.prepare(model, {.state = type});
  train(engine, optimizer, model, 0, steps);
  return flat(model, &engine);
}

/// The shard of elements that differ by more than fp32's rounding. That rounding tips a few draws.
double unlike(const at::Tensor& left, const at::Tensor& right) {
  return left.to(at::kDouble).sub(right).abs().le(5e-7).logical_not().to(at::kDouble).mean().item<double>();
}

Config placed(Offload optimizer, Offload weights, Precision precision = Precision::Bf16) {
  Config config = paging_config();
  config.offload_optimizer_device = optimizer;
  config.offload_param_device = weights;
  config.mixed_precision = precision;
  return config;
}

TEST(EightBit, FollowsAPlainImplementationWhateverTheLayout) {
  for (const auto& [type, precision] :
       {std::pair(StateType::EightBit, Precision::Bf16), std::pair(StateType::EightBitSr, Precision::Bf16),
        std::pair(StateType::EightBit, Precision::Fp16), std::pair(StateType::EightBitSr, Precision::Fp32)}) {
    const at::Tensor expected =
        reference(Slopes(), type == StateType::EightBitSr && precision == Precision::Bf16, kSteps);
    for (const Offload optimizer : {Offload::Cpu, Offload::None}) {
      Config config = placed(optimizer, Offload::None, precision);
      config.zero_stage = 0;
      config.bucket_size = 1 << 20;
      const at::Tensor whole = trained(config, type);
      EXPECT_LT(unlike(whole, expected), 1e-3) << describe(config);

      config = placed(optimizer, Offload::Cpu, precision);
      EXPECT_TRUE(trained(config, type).equal(whole)) << describe(config);
      config = placed(optimizer, Offload::None, precision);
      config.zero_stage = 1;
      config.bucket_size = 9000;
      config.gradient_accumulation_steps = 2;
      EXPECT_TRUE(trained(config, type).equal(whole)) << describe(config);
    }
  }
}

TEST(EightBit, TheDeviceTakesALargeParameterInPieces) {
  if (ranks() > 1) {
    GTEST_SKIP() << "pieces are cut from a rank's shard, whatever its size";
  }
  const std::vector<std::int64_t> sizes{(1 << 22) + 70'000};
  const at::Tensor on_host = trained(placed(Offload::Cpu, Offload::None), StateType::EightBitSr, Slopes(sizes), 2);
  const at::Tensor on_device = trained(placed(Offload::None, Offload::None), StateType::EightBitSr, Slopes(sizes), 2);
  EXPECT_LT(unlike(on_host, on_device), 1e-4);
}

TEST(EightBit, LearnsAsFp32Does) {
  std::vector<double> losses;
  for (const StateType type : kTypes) {
    Config config = placed(Offload::Cpu, Offload::None);
    config.device = DeviceKind::Cpu;
    config.bucket_size = 1 << 20;
    Engine engine(config);
    Stack teacher(2, 32, 1);
    Stack model(2, 32, 2);
    engine.manage(teacher);
    Optimizer optimizer = engine.prepare(model, {.lr = 2e-3, .state = type});
    const auto loss = [&](std::int64_t seed, std::int64_t rows) {
      const at::Tensor x = model.input(seed, rows);
      const at::Tensor noise = model.input(seed + 10'000, rows).mul(0.1);
      return model.forward(x).sub(teacher.forward(x).add(noise)).to(at::kFloat).square().mean();
    };
    const auto first = loss(-1, 512).item<double>();
    for (int step = 0; step < 300; ++step) {
      engine.backward(loss(step, 16));
      optimizer.step();
    }
    losses.push_back(loss(-1, 512).item<double>());
    EXPECT_LT(losses.back(), first / 3);
    EXPECT_NEAR(losses.back() / losses.front(), 1, 0.02);
  }
}

TEST(EightBit, RefusesWhatCannotWorkAndLosesNothing) {
  Engine engine(placed(Offload::Cpu, Offload::Cpu, Precision::Fp16));
  Slopes model;
  EXPECT_THAT([&] { static_cast<void>(engine.prepare(model, {.state = StateType::EightBitSr})); },
              ThrowsMessage<InputError>(HasSubstr("--mixed_precision bf16")));
  const std::vector<ParameterGroup> groups{{{model.weights[0]}, {}},
                                           {{model.weights[1]}, {.state = StateType::EightBit}}};
  EXPECT_THAT([&] { static_cast<void>(engine.prepare({{model}}, groups)); },
              ThrowsMessage<InputError>(HasSubstr("Fp32 and EightBit")));

  Optimizer optimizer = engine.prepare(model, {.state = StateType::EightBit});
  engine.backward(model.loss(0));
  optimizer.options().state = StateType::Fp32;
  EXPECT_THAT([&] { optimizer.step(); }, ThrowsMessage<InputError>(HasSubstr("from EightBit to Fp32")));
  optimizer.options().state = StateType::EightBit;
  optimizer.step();
  EXPECT_LT(unlike(flat(model, &engine), reference(Slopes(), false, 1)), 1e-3);
}

TEST(EightBit, AnUpdateOnTheDeviceNeedsNoValuesNoWaitAndLittleRoom) {
  if (accelerator() != DeviceKind::Sim || ranks() > 1) {
    GTEST_SKIP() << "it is for one simulated device";
  }
  const sim::Options before = sim::options();
  sim::install({.shapes_only = true});
  for (const StateType type : {StateType::EightBit, StateType::EightBitSr}) {
    Engine engine(placed(Offload::None, Offload::None));
    torch::nn::Module model;
    model.register_parameter("weight", at::zeros({3 << 22}));
    Optimizer optimizer = engine.prepare(model, {.state = type});
    runtime::TrainedBucket& trained = runtime::Access::sharded(optimizer).buckets().front();
    static_cast<void>(engine.memory());
    const std::int64_t held = engine.memory().peak_device_bytes.value_or(0);
    sim::reset_counters();
    trained.state->update(
        {.segments = {{trained.bucket.shard, optimizer.options()}}, .change = trained.bucket.gate.close()});
    EXPECT_THAT(sim::counters().host_waits, ::testing::IsEmpty());
    EXPECT_LE(engine.memory().peak_device_bytes.value_or(0) - held, 4096);
  }
  sim::install(before);
}

/// For each parameter's part of this rank's shards, the masters and then the arrays.
std::vector<at::Tensor> read_state(const Optimizer& optimizer) {
  std::vector<at::Tensor> parts;
  for (const runtime::TrainedBucket& trained : runtime::Access::sharded(optimizer).buckets()) {
    static_cast<void>(trained.bucket.gate.pass());
    for (const runtime::Parameter& parameter : trained.bucket.parameters) {
      if (const runtime::Range range = parameter.range.intersect(trained.bucket.shard); !range.empty()) {
        parts.push_back(trained.state->read(range));
        for (std::size_t array = 0; array < runtime::Access::sharded(optimizer).rule().arrays().size(); ++array) {
          parts.push_back(trained.state->read_array(array, range));
        }
      }
    }
  }
  return parts;
}

TEST(StateArrays, AreAlikeOnBothTiersAndReadableFromAnotherThread) {
  for (const StateType type : kTypes) {
    std::vector<std::vector<at::Tensor>> states;
    for (const Config& config : {placed(Offload::Cpu, Offload::Cpu), placed(Offload::None, Offload::None),
                                 placed(Offload::None, Offload::Cpu)}) {
      Engine engine(config);
      Slopes model;
      Optimizer optimizer = engine.prepare(model, {.state = type});
      train(engine, optimizer, model, 0, 2);
      auto reading = std::async(std::launch::async, read_state, optimizer);
      engine.backward(model.loss(2));
      states.push_back(reading.get());
      optimizer.step();
    }
    for (const std::vector<at::Tensor>& state : states) {
      ASSERT_EQ(state.size(), states[0].size());
      for (std::size_t index = 0; index < state.size(); ++index) {
        ASSERT_EQ(state[index].scalar_type(), states[0][index].scalar_type());
        ASSERT_EQ(state[index].sizes(), states[0][index].sizes());
        EXPECT_LE(state[index].isclose(states[0][index], 1e-4, 1e-9).logical_not().sum().item<std::int64_t>(), 2);
      }
    }
  }
}

TEST(EightBit, ARehearsedHostUpdateTakesItsTimeAndTouchesNoMemory) {
  if (accelerator() != DeviceKind::Sim || ranks() > 1) {
    GTEST_SKIP() << "it is for one simulated device";
  }
  constexpr std::int64_t kCount = 1 << 26;
  const sim::Options options = sim::options();
  sim::install({.shapes_only = true});
  {
    Engine engine(placed(Offload::Cpu, Offload::Cpu));
    const runtime::RankContext& parts = runtime::Access::impl(engine)->rank();
    const_cast<offload::Backend&>(parts.device.backend()).access = [](c10::function_ref<void()>) {};
    const std::int64_t before = host_bytes();
    torch::nn::Module model;
    const at::Tensor weight = model.register_parameter("weight", at::empty({kCount}));
    Optimizer optimizer = engine.prepare(model, {.state = StateType::EightBit});
    engine.backward(weight.sum());
    optimizer.step();
    const double start = sim::host_time();
    parts.worker.finish_all();
    // It moves fewer bytes than an exact update, and is no faster for that.
    EXPECT_NEAR((sim::host_time() - start) * sim::options().profile.host_update_elements / kCount, 1, 0.02);
    static_cast<void>(read_state(optimizer));
    EXPECT_LT(host_bytes() - before, kCount / 4);
  }
  sim::install(options);
}

TEST(EightBit, HostBytesForEachParameterMeetTheirGoals) {
  if (ranks() > 1) {
    GTEST_SKIP() << "Memory.UnderStage3ARanksShareFallsAsOneOverRanks has the ranks' shards";
  }
  // The whole process, the simulated device's buffers included.
  const auto measure = [](StateType type, int depth) {
    constexpr std::int64_t kWidth = 512;
    Config config = placed(Offload::Cpu, Offload::Cpu);
    config.bucket_size = 1 << 20;
    const std::int64_t before = host_bytes();
    Engine engine(config);
    Stack model(depth, kWidth);
    Optimizer optimizer = engine.prepare(model, {.state = type});
    engine.backward(model.loss());
    optimizer.step();
    model.loss().item(); // The update has ended, so every page has been touched.
    return static_cast<double>(host_bytes() - before) / static_cast<double>(depth * kWidth * (kWidth + 1));
  };
  measure(StateType::Fp32, 2); // What the libraries take once is not counted.
  for (const auto& [type, least] : {std::pair(kTypes[0], 14), std::pair(kTypes[1], 8), std::pair(kTypes[2], 6)}) {
    const double bytes = measure(type, 128);
    std::cout << "host bytes for each parameter: " << bytes << "\n";
    EXPECT_GT(bytes, least - 0.1);
    EXPECT_LE(bytes, least + 0.5);
  }
}

} // namespace
} // namespace dt::testing
