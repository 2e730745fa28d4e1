#include <ATen/TensorOperators.h>
#include <c10/core/GradMode.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <array>

#include "runtime/checkpoint/reader.h"
#include "tests/checkpoint/run.h"

namespace dt::testing {
namespace {

namespace fs = std::filesystem;
using runtime::checkpoint::name_of;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;

constexpr std::array kStates{StateType::Fp32, StateType::EightBit, StateType::EightBitSr};

RunOptions options_for(StateType state, Config config = paging_config()) {
  config.mixed_precision = state == StateType::EightBitSr ? Precision::Bf16 : Precision::Fp32;
  return {.config = config, .state = state};
}

Config resident_config() {
  Config config = placements(DeviceKind::Cpu).front();
  config.bucket_size = 1 << 20;
  return config;
}

/// The weights, the optimizer's arrays and the step counts.
std::map<std::string, at::Tensor> stored_state(const fs::path& folder) {
  runtime::checkpoint::Peers alone;
  const runtime::checkpoint::Reader reader(alone, folder);
  std::map<std::string, at::Tensor> state;
  for (const char* prefix : {"weights/", "state/"}) {
    for (const std::string& key : reader.keys(prefix)) {
      state[key] = reader.read(key);
    }
  }
  for (const auto& [key, steps] : reader.manifest().steps) {
    state["steps of " + key] = seeded({1}, 0).fill_(steps);
  }
  return state;
}

void expect_exact_resume(RunOptions options) {
  SCOPED_TRACE(describe(options.config) + " " + name_of(options.state));
  options.noisy = true;
  const Scratch scratch;
  std::vector<double> losses;
  std::map<std::string, at::Tensor> values;
  {
    TrainingRun whole(options);
    whole.train(0, 5);
    PendingCheckpoint pending = save_checkpoint(whole.engine, scratch / "middle");
    losses = whole.train(5, 8);
    values = whole.values();
    pending.wait();
  }
  TrainingRun resumed(options);
  resumed.train(0, 1); // So that there are copies on the device to go stale,
  resumed.backward(1); // and a gradient to discard.
  Checkpoint::open(resumed.engine, scratch / "middle").restore(resumed.engine);
  EXPECT_EQ(resumed.train(5, 8), losses);
  EXPECT_THAT(differences(resumed.values(), values), IsEmpty());
}

TEST(Resume, IsTheUninterruptedRunBitForBitInEveryPlacement) {
  constexpr std::array kPrecisions{Precision::Fp32, Precision::Bf16, Precision::Fp16};
  std::size_t turn = 0;
  for (Config config : placements(accelerator())) {
    if (ranks() > 1 || config.zero_stage == 0) { // On one rank the stages are the same.
      config.mixed_precision = kPrecisions.at(turn % kPrecisions.size());
      config.gradient_accumulation_steps = turn++ % 5 == 0 ? 2 : 1;
      expect_exact_resume({.config = config});
    }
  }
  expect_exact_resume({.config = resident_config()});
}

TEST(Resume, IsTheUninterruptedRunBitForBitWithEveryStateOnEveryTier) {
  const Scratch disk;
  for (const StateType state : kStates) {
    for (const Offload tier : {Offload::None, Offload::Cpu, Offload::Nvme}) {
      RunOptions options{.state = state};
      options.config.mixed_precision = Precision::Bf16;
      options.config.offload_optimizer_device = tier;
      if (tier == Offload::Nvme) {
        options.config.nvme_path = disk / "state";
        options.config.optimizer_host_memory = 0;
      }
      expect_exact_resume(options);
    }
  }
}

/// The checkpoint was saved after `done` steps, on any layout. Leaves the run two steps on, saved as `next`.
void expect_continuation(const RunOptions& options, const fs::path& folder, int done, const fs::path& next) {
  SCOPED_TRACE(folder.string());
  const Scratch scratch;
  std::map<std::string, at::Tensor> start;
  std::map<std::string, at::Tensor> expected;
  {
    TrainingRun whole(options);
    start = whole.values();
    whole.train(0, done + 2);
    expected = whole.values();
  }
  TrainingRun resumed(options);
  Checkpoint::open(resumed.engine, folder).restore(resumed.engine);
  save_checkpoint(resumed.engine, scratch / "again").wait();
  EXPECT_THAT(differences(stored_state(scratch / "again"), stored_state(folder)), IsEmpty());

  resumed.train(done, done + 2);
  save_checkpoint(resumed.engine, next).wait();
  // Relative to how far training moved the weights. In 8 bits, and more so in bf16, a sum that differs in its
  // last bit can round to another code.
  constexpr std::array kTolerances{1e-4, 1e-2, 1e-1};
  const auto values = resumed.values();
  double worst = 0;
  for (const char* name : {"0/0/weight", "0/1/weight", "1/0/weight"}) {
    const auto moved = (expected.at(name) - start.at(name)).norm().item<double>();
    worst = std::max((values.at(name) - expected.at(name)).norm().item<double>() / moved, worst);
  }
  EXPECT_LT(worst, kTolerances.at(static_cast<std::size_t>(options.state)));
  ::testing::Test::RecordProperty(name_of(options.state), ::testing::PrintToString(worst));
}

// Leg 0 saves at stage 3 with both offloads. Leg 1 goes on at stage 0 on the CPU, and leg 2 at stage 1 on the device.
TEST(Relay, PassesToOtherRanksStagesOffloadsBucketsAndDevices) {
  const std::vector<std::string> arguments = ::testing::internal::GetArgvs();
  if (arguments.size() < 4) {
    GTEST_SKIP() << "ctest runs the legs in turn, as checkpoint_test.relay*";
  }
  const int leg = std::stoi(arguments[arguments.size() - 2]);
  const auto folder = [&](int number, StateType state) {
    return fs::path(arguments.back()) / std::to_string(number) / name_of(state);
  };
  for (const StateType state : kStates) {
    if (leg == 0) {
      TrainingRun run(options_for(state));
      run.train(0, 4);
      save_checkpoint(run.engine, folder(0, state),
                      {.shared = {{"step", "4"}}, .own = {{"rank", std::to_string(rank())}}})
          .wait();
    } else {
      const Config config = leg == 1 ? resident_config() : placements(accelerator()).at(4);
      expect_continuation(options_for(state, config), folder(leg - 1, state), 2 + (2 * leg), folder(leg, state));
    }
  }
}

// These were written by the relay's first leg. Every later release must open them, so they are never written again.
TEST(Resume, ContinuesFromTheCheckpointsOfFormat1) {
  const Scratch scratch;
  for (const StateType state : kStates) {
    const fs::path folder = fs::path(DT_FORMAT_1) / name_of(state);
    expect_continuation(options_for(state, resident_config()), folder, 4, scratch / "next");
    const Checkpoint checkpoint = Checkpoint::open(folder);
    EXPECT_EQ(checkpoint.world_size(), 2);
    EXPECT_EQ(checkpoint.shared(), (NamedBytes{{"step", "4"}}));
    EXPECT_EQ(checkpoint.own(1), (NamedBytes{{"rank", "1"}}));
  }
}

TEST(Resume, ChangesThatFollowASaveWaitForIt) {
  const Scratch disk;
  Config on_disk = paging_config();
  on_disk.offload_optimizer_device = on_disk.offload_param_device = Offload::Nvme;
  on_disk.nvme_path = disk / "state";
  on_disk.optimizer_host_memory = 0;
  for (const Config& config : {resident_config(), paging_config(), on_disk}) {
    for (const bool by_update : {true, false}) {
      const Scratch scratch;
      // Alone and on the CPU, a weight is more than one piece.
      TrainingRun run(
          {.config = config, .width = by_update && ranks() == 1 && config.device == DeviceKind::Cpu ? 1450 : 300});
      run.backward(0);
      const auto before = run.values();
      PendingCheckpoint pending = save_checkpoint(run.engine, scratch / "saved");
      if (by_update) {
        run.step();
      } else {
        const c10::NoGradGuard no_grad;
        run.parameter(2, "rare").fill_(7);
      }
      pending.wait();
      EXPECT_FALSE(run.values().at("1/0/rare").equal(before.at("1/0/rare")));
      const Weights saved = Checkpoint::open(run.engine, scratch / "saved").weights(1);
      EXPECT_THAT(saved.names(), ::testing::UnorderedElementsAre("weight", "bias", "tied", "rare", "seen"));
      for (const char* name : {"weight", "tied", "rare"}) {
        EXPECT_TRUE(saved.at(name).read().equal(before.at(std::string("1/0/") + name))) << name;
      }
    }
  }
}

TEST(Resume, AMismatchIsNamedAndChangesNothing) {
  const auto expect_refusal = [](const RunOptions& options, const std::string& words) {
    TrainingRun run(options);
    const auto before = run.values();
    const Checkpoint checkpoint = Checkpoint::open(run.engine, fs::path(DT_FORMAT_1) / "fp32");
    EXPECT_THAT([&] { checkpoint.restore(run.engine); }, ThrowsMessage<InputError>(HasSubstr(words)));
    EXPECT_THAT(differences(run.values(), before), IsEmpty());
  };
  expect_refusal({.width = 24}, "weight of optimizer 0's model 0 has the shape [23, 23] in it, and [24, 24] here");
  expect_refusal({.state = StateType::EightBit}, "Resume with --optimizer_state fp32");

  Engine bare(paging_config());
  const Checkpoint checkpoint = Checkpoint::open(bare, fs::path(DT_FORMAT_1) / "fp32");
  EXPECT_THAT([&] { checkpoint.restore(bare); }, ThrowsMessage<InputError>(HasSubstr("it holds 2 optimizers")));
  EXPECT_THROW(static_cast<void>(checkpoint.weights(1, 1)), InputError);
}

} // namespace
} // namespace dt::testing
