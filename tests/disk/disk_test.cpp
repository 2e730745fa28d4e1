// Homes on a disk, each beside the plain run.

#include <dt/empty.h>
#include <dt/errors.h>
#include <fcntl.h>
#include <gmock/gmock.h>
#include <malloc.h>
#include <sys/resource.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <optional>
#include <thread>

#include "offload/scratch_file.h"
#include "partition/placement.h"
#include "runtime/plan/hardware_budget.h"
#include "simulator/simulator.h"
#include "simulator/timing.h"
#include "tests/disk/fixture.h"

namespace dt::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;

std::int64_t figure(const char* file, const std::string& key) {
  std::ifstream text(file);
  std::int64_t value = -1;
  for (std::string word; text >> word && !(word == key && text >> value);) {
  }
  return value;
}

TEST_F(Disk, FrozenWeightsInTheirFilesTrainAlike) {
  const ModelOptions options = saved(Stack(24, 100)); // Each matrix takes several reads, and the ring a third of them.
  for (const auto& [device, precision] : {std::pair(accelerator(), Precision::Fp32),
                                          {accelerator(), Precision::Bf16},
                                          {DeviceKind::Cpu, Precision::Bf16}}) {
    Config config = paging_config();
    config.device = device;
    config.mixed_precision = precision;
    config.bucket_size = 40 * kKiB;
    at::Tensor plain;
    for (const std::int64_t allowed : {kMiB * 16, kMiB / 4, kMiB * 0}) {
      SCOPED_TRACE(describe(config) + " within " + std::to_string(allowed));
      config.frozen_host_memory = allowed;
      Engine engine(config);
      Stack frozen(24, 100, 1);
      Stack model(1, 100);
      engine.manage(frozen, options);
      Optimizer optimizer = engine.prepare(model, {});
      const at::Tensor result = train(engine, frozen, model, optimizer);
      MemoryReport report = engine.memory();
      EXPECT_EQ(report.disk.empty(), !plain.defined());
      EXPECT_LE(report.host["frozen weights"] * ranks(), allowed);
      EXPECT_TRUE(!plain.defined() || report.host["frozen weights"] * ranks() >= allowed * 3 / 4);
      plain = plain.defined() ? plain : result;
      EXPECT_TRUE(result.equal(plain));
      EXPECT_TRUE(flat(frozen, &engine).equal(flat(Stack(24, 100)).to(engine.dtype()).to(at::kFloat)));
    }
  }
}

TEST_F(Disk, ASteadyPassNeitherReadsNorWaitsOnItsOwnThread) {
  if (accelerator() != DeviceKind::Sim) {
    GTEST_SKIP() << "needs the simulated device";
  }
  Config config = in_files();
  config.bucket_size = 20 * kKiB;
  Engine engine(config);
  Stack frozen(30, 64);
  engine.manage(frozen, saved(frozen));
  const at::Tensor input = frozen.input();
  frozen.forward(input);
  sim::reset_counters();
  const std::int64_t own = figure("/proc/thread-self/io", "rchar:");
  frozen.forward(input);
  EXPECT_LT(figure("/proc/thread-self/io", "rchar:") - own, kKiB);
  sim::Counters counters = sim::counters();
  EXPECT_GT(counters.uploaded_bytes, 20 * 64 * 64 * 4);
  EXPECT_EQ(counters.registrations + counters.pageable_copies + counters.host_waits[std::this_thread::get_id()], 0);
}

TEST_F(Disk, TheAllowanceIsForAllLiveModels) {
  Config config = paging_config();
  config.frozen_host_memory = 12 * 8 * kKiB; // A layer takes two pages.
  Engine engine(config);
  std::array<Stack, 3> models;
  const ModelOptions options = saved(models[0]);
  const auto on_host = [&] { return engine.memory().host["frozen weights"] * ranks() / (8 * kKiB); };
  engine.manage(models[0], options);
  EXPECT_EQ(on_host(), 10);
  engine.manage(models[1], options);
  EXPECT_EQ(on_host(), 12);
  models[1].loss(); // Reads are under way at the release.
  engine.release(models[0]);
  engine.manage(models[2], options);
  EXPECT_EQ(on_host(), 12);
  EXPECT_TRUE(models[1].loss().equal(models[2].loss()));
  engine.release(models[1]);
  EXPECT_THAT(engine.memory().disk, IsEmpty());
  EXPECT_FALSE(engine.memory().host.contains("disk buffers"));
}

TEST_F(Disk, AModelLargerThanTheHostBudgetRunsAndSavesWithinIt) {
  const ModelOptions options = saved(Stack(256, 256)); // 64 MiB.
  const double expected = Stack(256, 256).loss().item<double>();
  Config config = paging_config();
  config.bucket_size = 260 * kKiB;
  config.host_memory = 16 * kMiB * ranks();
  Engine engine(config);
  const auto use = [&](int depth) {
    std::optional<Stack> frozen;
    {
      const BuildEmpty empty;
      frozen.emplace(depth, 256);
    }
    engine.manage(*frozen, options);
    const double loss = frozen->loss().item<double>();
    engine.weights(*frozen).save(folder_ / "copy.safetensors");
    engine.release(*frozen);
    return loss;
  };
  use(2); // What the libraries take once is not counted.
  malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << "5";
  const std::int64_t before = figure("/proc/self/status", "VmHWM:");
  EXPECT_NEAR(use(256), expected, expected * 1e-3);
  EXPECT_LT((figure("/proc/self/status", "VmHWM:") - before) * kKiB, *config.host_memory + (8 * kMiB));
}

TEST_F(Disk, AFileMayGoButNotChange) {
  const fs::path path = folder_ / "model.safetensors";
  const std::vector<std::function<void()>> changes{[&] { fs::remove(path); }, [&] { saved(Stack(40, 32, 5)); },
                                                   [&] { fs::resize_file(path, fs::file_size(path) / 2); },
                                                   [&] { std::fstream(path).seekp(-9, std::ios::end) << "changed"; }};
  for (std::size_t index = 0; index < changes.size(); ++index) {
    Engine engine(in_files());
    Stack frozen(40);
    saved(frozen);
    fs::last_write_time(path, fs::last_write_time(path) - std::chrono::seconds(5)); // Clocks of files are coarse.
    engine.manage(frozen, {.weights = Weights::open(path)});
    const at::Tensor before = frozen.loss();
    changes[index]();
    if (index < 2) {
      EXPECT_TRUE(frozen.loss().equal(before));
    } else {
      EXPECT_THAT(
          [&] { frozen.loss(); },
          ThrowsMessage<InputError>(HasSubstr(path.string() + (index == 2 ? " was truncated" : " was changed"))));
    }
  }
}

TEST_F(Disk, WritesReachParametersOnAnyDiskButNeverTheModelsFile) {
  const auto edit = [](Stack& model) {
    const torch::NoGradGuard no_grad;
    model.layers[3]->weight[2].fill_(0.25);
    model.layers[7]->bias.mul_(2);
  };
  Stack plain(20);
  const ModelOptions options = saved(plain);
  edit(plain);
  Config config = on_nvme();
  config.offload_param_device = Offload::Nvme;
  Engine engine(config);
  std::array<Stack, 2> models{Stack(20), Stack(20)};
  engine.manage(models[0], options);
  const Optimizer optimizer = engine.prepare(models[1], {}, options);
  for (Stack& model : models) {
    model.loss();
    edit(model);
    EXPECT_NEAR(model.loss().item<double>(), plain.loss().item<double>(), 1e-5);
    EXPECT_TRUE(flat(model, &engine).equal(flat(plain)));
  }
  EXPECT_TRUE(options.weights->at("3.weight").read().equal(Stack(20).layers[3]->weight));
}

TEST_F(Disk, TheTierGivesTheHostsBits) {
  struct Case {
    StateType type;
    Precision precision;
    DeviceKind device;
    int stage;
    int accumulation;
    int depth;
    std::int64_t width; // At 750, even half of a matrix takes two windows.
  };
  for (const auto& [type, precision, device, stage, accumulation, depth, width] :
       {Case{StateType::Fp32, Precision::Bf16, accelerator(), 3, 1, 12, 50},
        Case{StateType::Fp32, Precision::Fp32, DeviceKind::Cpu, 0, 2, 6, 50},
        Case{StateType::Fp32, Precision::Fp16, accelerator(), 2, 1, 6, 50},
        Case{StateType::EightBit, Precision::Bf16, accelerator(), 3, 2, 6, 50},
        Case{StateType::EightBitSr, Precision::Bf16, accelerator(), 3, 1, 3, 750}}) {
    Config host = paging_config();
    host.mixed_precision = precision;
    host.device = device;
    host.zero_stage = stage;
    host.gradient_accumulation_steps = accumulation;
    SCOPED_TRACE(describe(host));
    MemoryReport report;
    const auto run = [&](const Config& config) {
      Engine engine(config);
      Stack frozen(1, width);
      Stack model(depth, width);
      engine.manage(frozen);
      Optimizer optimizer = engine.prepare(model, {.state = type});
      optimizer.set_max_grad_norm(0.1);
      at::Tensor result = train(engine, frozen, model, optimizer, 3 * accumulation);
      report = engine.memory();
      EXPECT_TRUE(!fs::exists(folder_ / "nvme") || fs::is_empty(folder_ / "nvme"));
      return result;
    };
    const at::Tensor plain = run(host);
    const std::int64_t state = report.host["optimizer state"];
    EXPECT_FALSE(plain.slice(0, 3 * accumulation).equal(flat(Stack(depth, width))));

    Config config = on_nvme(host);
    EXPECT_TRUE(run(config).equal(plain));
    EXPECT_EQ(report.disk["optimizer state"], state);
    EXPECT_FALSE(report.host.contains("optimizer state"));

    config.offload_param_device = Offload::Nvme;
    config.optimizer_host_memory = state * ranks() / 2;
    EXPECT_TRUE(run(config).equal(plain));
    EXPECT_THAT(report.host["optimizer state"], AllOf(::testing::Gt(state / 4), ::testing::Le(state / 2)));
    EXPECT_TRUE(report.disk.contains("trained weights") && !report.host.contains("trained weights"));
  }
}

TEST_F(Disk, ADiskThatWillNotDoIsRefusedBeforeTraining) {
  Config config = on_nvme();
  Stack model;
  const auto prepare = [&] { static_cast<void>(Engine(config).prepare(model, {})); };
  config.nvme_path.clear();
  EXPECT_THAT(prepare, ThrowsMessage<InputError>(HasSubstr("--nvme_path")));
  std::ofstream(folder_ / "file").put('x');
  config.nvme_path = folder_ / "file";
  Engine engine(config);
  EXPECT_THAT([&] { static_cast<void>(engine.prepare(model, {})); },
              ThrowsMessage<InputError>(HasSubstr("cannot make a file in " + config.nvme_path)));

  fs::remove(config.nvme_path);
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{kKiB, before.rlim_max};
  std::string message;
  setrlimit(RLIMIT_FSIZE, &small);
  try {
    static_cast<void>(engine.prepare(model, {}));
  } catch (const c10::OutOfMemoryError& error) {
    message = error.what_without_backtrace();
  }
  setrlimit(RLIMIT_FSIZE, &before);
  EXPECT_THAT(message, AllOf(HasSubstr("ulimit -f"), HasSubstr("optimizer state"), HasSubstr("--nvme_path")));
  EXPECT_THAT(engine.memory().disk, IsEmpty());
  EXPECT_TRUE(flat(model).equal(flat(Stack())));
}

TEST_F(Disk, AScratchFileHoldsAnyRangeOrOnlyCountsWhenAccessIsLeftOut) {
  const offload::Device device({});
  offload::Memory memory(device, {.host_budget = kMiB});
  const auto exbibyte = std::int64_t{1} << 60;
  EXPECT_THAT([&] { offload::ScratchFile(memory, {folder_, {{offload::Purpose::OptimizerState, exbibyte}}}); },
              ThrowsMessage<c10::OutOfMemoryError>(HasSubstr(" free.")));

  offload::ScratchFile file(memory, {folder_, {{offload::Purpose::OptimizerState, 100'000}}});
  const at::Tensor expected = at::zeros({100'000}, at::kByte);
  torch::manual_seed(1);
  for (int round = 0; round < 30; ++round) {
    const auto offset = at::randint(50'000, {}).item<std::int64_t>();
    const at::Tensor part = expected.narrow(0, offset, at::randint(round % 2 == 0 ? 50 : 50'000, {}).item<int>());
    file.write(std::array{offload::ScratchFile::Extent{offset, part.random_()}});
    const at::Tensor found = at::empty({100'000 - round}, at::kByte);
    file.read(std::array{offload::ScratchFile::Extent{round, found}});
    ASSERT_TRUE(found.equal(expected.slice(0, round)));
  }

  const offload::Device accounting({.access = [](c10::function_ref<void()>) {}});
  offload::Memory nothing(accounting, {.host_budget = 300'000 * kMiB});
  offload::ScratchFile absent(nothing, {folder_ / "absent", {{offload::Purpose::OptimizerState, exbibyte}}});
  absent.write(std::array{offload::ScratchFile::Extent{
      0, nothing.on_host(offload::Purpose::Gradients, 200'000 * kMiB, at::kByte, offload::Pinned::No)}});
  EXPECT_FALSE(fs::exists(folder_ / "absent"));
  EXPECT_EQ(nothing.ledger().traffic().written, 200'000 * kMiB);
  EXPECT_EQ(nothing.ledger().take_peak(offload::Tier::Host).holdings[offload::Purpose::Gradients], 200'000 * kMiB);
  EXPECT_LT(nothing.ledger().take_peak(offload::Tier::Host).total, kMiB);
}

TEST_F(Disk, WhereDirectTransfersAreRefusedTheCacheServes) {
  std::ofstream(folder_ / "file") << std::string(9000, 'a') << "end";
  const offload::DirectFile file(open((folder_ / "file").c_str(), O_RDONLY), "file");
  std::vector<std::byte> memory(3 * offload::kDiskBlock);
  std::byte* unaligned = &memory[1]; // Which no disk takes.
  EXPECT_EQ(std::string_view(reinterpret_cast<const char*>(file.read(8999, 4, unaligned)), 4), "aend");
  EXPECT_EQ(file.read(8999, 5, unaligned), nullptr);
}

TEST_F(Disk, WhatLeavesMemoryIsSpreadEvenly) {
  const std::vector<std::int64_t> sizes(9, 10);
  EXPECT_THAT(partition::keep_evenly(sizes, 60), ::testing::ElementsAre(1, 0, 1, 1, 0, 1, 1, 0, 1));
  EXPECT_THAT(partition::keep_evenly(sizes, 90), ::testing::Each(true));
  EXPECT_THAT(partition::keep_evenly(sizes, 9), ::testing::Each(false));
}

/// Engines that are made meanwhile are rehearsed.
class Rehearsal {
 public:
  Rehearsal() {
    const runtime::HardwareBudget hardware{.device = DeviceKind::Sim, .card = sim::Profile().name};
    setenv(runtime::kRehearsalVariable, hardware.text().c_str(), 1);
  }
  ~Rehearsal() {
    unsetenv(runtime::kRehearsalVariable);
    sim::install();
  }
  Rehearsal(const Rehearsal&) = delete;
  Rehearsal& operator=(const Rehearsal&) = delete;
};

class Rehearsed : public Disk {
 protected:
  void SetUp() override {
    if (accelerator() != DeviceKind::Sim || ranks() > 1) {
      GTEST_SKIP() << "a rehearsal is one process on the simulated device";
    }
  }
};

TEST_F(Rehearsed, ItCountsWhatARealRunHoldsAndMakesNoFile) {
  ModelOptions options = saved(Stack(12, 128));
  options.store_as_fp8 = true;
  Config config = on_nvme();
  config.offload_param_device = Offload::Nvme;
  config.frozen_host_memory = 100 * kKiB;
  config.optimizer_host_memory = 300 * kKiB;
  const auto run = [&] {
    Engine engine(config);
    Stack frozen(12, 128);
    Stack model(4, 128);
    engine.manage(frozen, options);
    Optimizer optimizer = engine.prepare(model, {}, options);
    train(engine, frozen, model, optimizer, 2);
    const MemoryReport report = engine.memory();
    return std::array{report.device, report.host, report.disk};
  };
  const auto real = run();
  fs::remove(config.nvme_path);
  fs::resize_file(folder_ / "model.safetensors", 0);
  const Rehearsal rehearsal;
  EXPECT_EQ(run(), real);
  EXPECT_FALSE(fs::exists(config.nvme_path));
}

TEST_F(Rehearsed, ReadingFilesOverlapsArithmeticInModelledTime) {
  constexpr int kDepth = 96;
  constexpr std::int64_t kWidth = 4096;
  const Rehearsal rehearsal;
  std::int64_t in_files = 0;
  const auto seconds = [&](std::int64_t allowed) {
    Config config = paging_config();
    config.mixed_precision = Precision::Bf16;
    config.bucket_size.reset();
    config.host_memory = 8192 * kMiB;
    config.frozen_host_memory = allowed;
    Engine engine(config);
    std::optional<Stack> frozen;
    {
      const BuildEmpty empty;
      frozen.emplace(kDepth, kWidth);
    }
    Weights shapes;
    for (const auto& item : frozen->named_parameters()) {
      shapes.set(item.key(), {item.value().sizes().vec(), at::kBFloat16});
    }
    engine.manage(*frozen, {.weights = shapes});
    in_files = engine.memory().disk["frozen weights"];
    const at::Tensor input = at::empty({40'000, kWidth}, at::device(engine.device()).dtype(at::kBFloat16));
    double start = 0;
    for (int pass = 0; pass < 3; ++pass) {
      start = sim::host_time();
      frozen->forward(input).sum().item();
    }
    return sim::host_time() - start;
  };
  const double arithmetic = seconds(8192 * kMiB);
  const double both = seconds(kDepth * kWidth * kWidth); // Half of it.
  const double reading = static_cast<double>(in_files) / sim::Profile().disk_bytes;
  EXPECT_NEAR(reading / arithmetic, 1, 0.2); // One after the other, they would take twice as long.
  EXPECT_LT(both, 1.1 * std::max(arithmetic, reading));
  RecordProperty("seconds", ::testing::PrintToString(std::array{arithmetic, reading, both}));
}

} // namespace
} // namespace dt::testing
