// Memory as the allocator and the kernel see it, not as the engine's ledger reports it; and what a steady step does.

#include <dt/recompute.h>
#include <gmock/gmock.h>
#include <malloc.h>

#include <filesystem>
#include <fstream>
#include <thread>
#include <utility>

#include "simulator/simulator.h"
#include "simulator/timing.h"
#include "tests/runtime/models.h"

namespace dt::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

std::int64_t heap_bytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<std::int64_t>(heap.uordblks + heap.hblkhd);
}

/// The engine's host memory is outside the heap, in mappings that a fork does not copy. So is a GPU's driver's, which
/// grows as it sees fit, but that is mapped from files in /dev.
std::int64_t unforked_bytes() {
  std::ifstream mappings("/proc/self/smaps");
  bool of_a_driver = false;
  std::int64_t size = 0;
  std::int64_t total = 0;
  for (std::string line; std::getline(mappings, line);) {
    if (line.starts_with("Size:")) {
      size = std::stoll(line.substr(line.find(' '))) * 1024;
    } else if (line.starts_with("VmFlags:")) {
      total += !std::exchange(of_a_driver, false) && line.find(" dc") != std::string::npos ? size : 0;
    } else if (line.find(" /dev/") != std::string::npos) {
      of_a_driver = true;
    }
  }
  return total;
}

std::ptrdiff_t entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), std::filesystem::directory_iterator());
}

/// A trained model that feeds a frozen one.
struct Chain {
  Chain(Engine& owner, int frozen_depth, int trained_depth, std::int64_t width = 32)
      : engine(owner), frozen(frozen_depth, width), model(trained_depth, width), optimizer(hand_over()) {}

  Optimizer hand_over() {
    engine.manage(frozen);
    return engine.prepare(model, {});
  }

  void step(const at::Tensor& input) {
    engine.backward(frozen.forward(model.forward(input)).to(at::kFloat).square().mean());
    optimizer.step();
  }

  void train(int steps) {
    for (int done = 0; done < steps; ++done) {
      step(model.input());
    }
  }

  Engine& engine;
  Stack frozen;
  Stack model;
  Optimizer optimizer;
};

struct Usage {
  double device = 0;
  double host = 0;
};

/// Bytes for each parameter of a trained model of 16.8 M and a frozen one like it, held after a step.
Usage measure(Config config, int depth = 64) {
  constexpr std::int64_t kWidth = 512;
  config.mixed_precision = Precision::Bf16;
  config.bucket_size = kMiB;
  Engine engine(config);
  const std::int64_t device_before = device_bytes(engine.device());
  if (engine.device().is_cuda()) { // Each new NCCL communicator takes host buffers at its first collectives.
    Chain first(engine, 1, 1, kWidth);
    first.train(1);
    engine.release(first.model);
    engine.release(first.frozen);
  }
  const std::int64_t host_before = host_bytes();
  Chain chain(engine, depth, depth, kWidth);
  chain.train(1);
  EXPECT_TRUE(config.offload_optimizer_device == Offload::None || unforked_bytes() > depth * kWidth * kWidth);
  chain.model.loss().item(); // The update has ended, so every page has been touched.
  engine.barrier();
  const auto parameters = static_cast<double>(depth * kWidth * (kWidth + 1));
  const Usage usage{static_cast<double>(device_bytes(engine.device()) - device_before) / parameters,
                    static_cast<double>(host_bytes() - host_before) / parameters};
  engine.barrier();
  return usage;
}

TEST(Memory, UnderStage3ARanksShareFallsAsOneOverRanks) {
  measure(paging_config(), 2); // What the libraries take once is not counted.

  // 14 bytes for a trained parameter and 2 for a frozen one. The simulated device's buffers are host memory too.
  const Usage offloaded = measure(paging_config());
  EXPECT_LT(offloaded.device, 0.6);
  EXPECT_NEAR(offloaded.host, (16.0 / ranks()) + 0.7, 0.9);

  // The device keeps whole fp32 masters: 2 bytes more.
  Config config = paging_config();
  config.offload_optimizer_device = config.offload_param_device = Offload::None;
  const Usage resident = measure(config);
  EXPECT_NEAR(resident.device, (18.0 / ranks()) + 0.3, 0.3);
  RecordProperty("host_bytes_per_parameter", ::testing::PrintToString(offloaded.host));
  RecordProperty("device_bytes_per_parameter", ::testing::PrintToString(resident.device));
}

TEST(Memory, OnTheCpuOperatorsReadTheOneCopyOfTheWeights) {
  constexpr double kParameters = 32 * 512 * 513;
  for (const Offload offload : {Offload::Cpu, Offload::None}) {
    Engine engine({.zero_stage = 3,
                   .offload_optimizer_device = offload,
                   .offload_param_device = offload,
                   .mixed_precision = Precision::Bf16,
                   .device = DeviceKind::Cpu});
    Stack(1, 512).loss().backward(); // What the libraries take once is not counted.
    const std::int64_t before = host_bytes();
    Stack model(32, 512);
    Optimizer optimizer = engine.prepare(model, {});
    engine.backward(model.loss());
    optimizer.step();
    model.loss().item(); // The update has ended, so every page has been touched.
    engine.barrier();
    // A second place for the weights would take 2 bytes more, and each for a whole gradient as much.
    EXPECT_NEAR(static_cast<double>(host_bytes() - before) / kParameters, (14.0 / ranks()) + 0.5, 1);
    engine.barrier();
  }
}

TEST(Memory, DestroyingAnEngineFreesAllThatItTook) {
  const at::Device device = Engine(paging_config()).device();
  const auto use_engines = [] {
    for (const Config& config : {placements(accelerator())[0], placements(accelerator())[12], paging_config()}) {
      measure(config, 16); // 64 MiB of state.
    }
  };
  use_engines(); // What the libraries take once is not counted.
  const std::int64_t device_before = device_bytes(device);
  const std::int64_t heap_before = heap_bytes();
  const std::int64_t unforked_before = unforked_bytes();
  const auto threads_before = entries_in("/proc/self/task");
  const auto files_before = entries_in("/proc/self/fd");
  use_engines();
  EXPECT_EQ(device_bytes(device), device_before);
  // Each engine draws other streams from LibTorch's pool, for which a GPU's driver allocates on first use.
  EXPECT_LT(heap_bytes() - heap_before, device.is_cuda() ? 16 * kMiB : kMiB);
  EXPECT_EQ(unforked_bytes(), unforked_before);
  EXPECT_EQ(entries_in("/proc/self/task"), threads_before);
  EXPECT_EQ(entries_in("/proc/self/fd"), files_before);
}

TEST(Memory, RecomputationKeepsOnlyItsInputs) {
  const Engine engine(paging_config());
  const auto model = std::make_shared<Stack>();
  model->to(engine.device());
  const at::Tensor input = model->input(0, 1024);
  const auto block = [model](const std::vector<at::Tensor>& inputs) { return std::vector{model->forward(inputs[0])}; };
  block({input}); // cuBLAS keeps the workspace that its first product takes.
  const std::int64_t before = device_bytes(engine.device());
  const std::vector<at::Tensor> outputs = recompute(block, {input});
  EXPECT_EQ(device_bytes(engine.device()) - before, outputs[0].nbytes());
}

TEST(Memory, AHostBudgetRefusesBeforeTraining) {
  Config config = paging_config();
  config.host_memory = 4 * kMiB;
  Engine engine(config);
  Stack model(8, 256);
  EXPECT_THAT([&] { static_cast<void>(engine.prepare(model, {})); },
              ThrowsMessage<c10::OutOfMemoryError>(
                  AllOf(HasSubstr("of host memory"), HasSubstr("optimizer state"), HasSubstr("--host_memory"))));
  EXPECT_THAT(engine.memory().host, ::testing::IsEmpty());
  EXPECT_TRUE(flat(model).equal(flat(Stack(8, 256))));
}

/// For what only the simulator can count or be made to do.
class Simulated : public ::testing::Test {
 protected:
  void SetUp() override {
    if (accelerator() != DeviceKind::Sim) {
      GTEST_SKIP() << "needs the simulated device";
    }
    config_.bucket_size = 64 << 10;
  }
  void TearDown() override {
    if (accelerator() == DeviceKind::Sim) {
      sim::install();
    }
  }

  Config config_ = paging_config();
};

TEST_F(Simulated, RunningOutNamesTheHolderAndTheFlag) {
  config_.offload_optimizer_device = Offload::None;
  config_.device_memory = 20 * kMiB / ranks();
  Engine engine(config_);
  Stack model(32, 256);
  EXPECT_THAT([&] { static_cast<void>(engine.prepare(model, {})); },
              ThrowsMessage<c10::OutOfMemoryError>(AllOf(HasSubstr("rank " + std::to_string(rank()) + " of"),
                                                         HasSubstr("(optimizer state"),
                                                         HasSubstr("--offload_optimizer_device cpu"))));
}

TEST_F(Simulated, WhatTheBudgetLeavesKeepsWeightsUntilTrimmed) {
  constexpr std::int64_t kFrozenBytes = std::int64_t{128} * 128 * 129 * 4;
  std::vector<std::int64_t> uploaded;
  for (const std::int64_t budget : {kFrozenBytes / 4, kFrozenBytes * 3 / 4, kFrozenBytes * 2}) {
    config_.device_memory = budget;
    config_.weight_cache.reset();
    Engine engine(config_);
    Chain chain(engine, 128, 1, 128);
    static_cast<void>(engine.memory());
    chain.train(4);
    sim::reset_counters();
    chain.train(1);
    uploaded.push_back(sim::counters().uploaded_bytes);
    EXPECT_LE(engine.memory().peak_device_bytes, budget);

    engine.trim();
    const at::Tensor validation = at::empty({budget / 2}, at::device(engine.device()).dtype(at::kByte));
    EXPECT_NEAR(chain.frozen.loss().item<double>(), Stack(128, 128).loss().item<double>(), 1e-4);
  }
  EXPECT_LT(uploaded[0], kFrozenBytes * 2);
  EXPECT_LT(uploaded[1], kFrozenBytes);
  EXPECT_LT(uploaded[2], kFrozenBytes / 20);
}

TEST_F(Simulated, TheCacheLeavesRoomForAPeakBeforeBackward) {
  config_.device_memory = 6 * kMiB;
  config_.weight_cache.reset();
  Engine engine(config_);
  Chain chain(engine, 128, 1, 128);
  for (int step = 0; step < 4; ++step) {
    at::empty({3 * kMiB}, at::device(engine.device()).dtype(at::kByte));
    chain.train(1);
  }
  EXPECT_GT(engine.memory().device["cached weights"], kMiB);
}

TEST_F(Simulated, TrimmingWaitsForTransfersInFlight) {
  config_.bucket_size = 4096;
  Engine engine(config_);
  Stack frozen(20);
  engine.manage(frozen);
  const at::Tensor first = frozen.layers[0](frozen.input());
  engine.trim();
  EXPECT_NEAR(frozen.loss().item<double>(), Stack(20).loss().item<double>(), 1e-5);
}

TEST_F(Simulated, ALoopThatOnlyRunsForwardKeepsPartOfTheModel) {
  config_.bucket_size = 4096 + 1024;
  Engine engine(config_);
  Stack frozen(12); // Twelve buckets, and room for six.
  engine.manage(frozen);
  const at::Tensor input = frozen.input();
  for (int pass = 0; pass < 14; ++pass) {
    if (pass == 2) {
      sim::reset_counters();
    }
    frozen.forward(input);
  }
  EXPECT_LT(sim::counters().uploaded_bytes, (4096 + 1024) * 12 * 11);
}

TEST_F(Simulated, ABucketThatKeepsRecurringCostsSuchALoopNoHits) {
  config_.bucket_size = 4096 + 1024;
  config_.weight_cache = 40 * (4096 + 1024);
  const auto uploaded = [&](bool adapted) {
    Engine engine(config_);
    Chain chain(engine, 100, 1);
    chain.train(2); // The cache is taken after them.
    const at::NoGradGuard no_grad;
    const at::Tensor input = chain.frozen.input();
    for (int pass = 0; pass < 8; ++pass) {
      if (pass == 3) {
        sim::reset_counters();
      }
      for (torch::nn::Linear& layer : chain.frozen.layers) {
        layer(adapted ? chain.model.forward(input) : input);
      }
    }
    return static_cast<double>(sim::counters().uploaded_bytes);
  };
  EXPECT_LT(uploaded(true), 1.1 * uploaded(false));
}

TEST_F(Simulated, WeightsWhoseMastersAreOnTheDeviceCrossNoLink) {
  config_.mixed_precision = Precision::Bf16;
  config_.offload_optimizer_device = Offload::None;
  const auto trained = [&](Offload weights) {
    config_.offload_param_device = weights;
    Engine engine(config_);
    Stack model(1, 2100); // On one rank, more than is rounded at once.
    Optimizer optimizer = engine.prepare(model, {});
    const at::Tensor input = model.input(0, 1);
    at::Tensor loss;
    for (int step = 0; step < 2; ++step) {
      engine.barrier();
      sim::reset_counters();
      loss = model.forward(input).to(at::kFloat).square().mean();
      engine.backward(loss);
      optimizer.step();
    }
    EXPECT_FALSE(engine.memory().host.contains("trained weights"));
    EXPECT_TRUE(ranks() > 1 || sim::counters().uploaded_bytes == 0); // Ranks may gather through the host.
    return at::cat({flat(model, &engine), loss.detach().cpu().view(1)});
  };
  EXPECT_TRUE(trained(Offload::Cpu).equal(trained(Offload::None)));
}

TEST_F(Simulated, ASteadyStepPinsNothingAndWaitsOnlyForTheNorm) {
  for (Config config : placements(DeviceKind::Sim)) {
    for (const int accumulation : {1, 2}) {
      config.gradient_accumulation_steps = accumulation;
      SCOPED_TRACE(describe(config));
      Engine engine(config);
      Chain chain(engine, 8, 8);
      const at::Tensor input = chain.model.input();
      for (int micro_batch = 0; micro_batch < 4 * accumulation; ++micro_batch) {
        if (micro_batch == 3 * accumulation) {
          sim::reset_counters();
        }
        chain.step(input);
      }
      sim::Counters counters = sim::counters();
      EXPECT_EQ(counters.pinned_allocations + counters.registrations + counters.pageable_copies, 0);
      EXPECT_LE(counters.host_waits[std::this_thread::get_id()], 1);
    }
  }
}

TEST_F(Simulated, UnderASmallPinningLimitNoTransferIsPageable) {
  const auto result = [&](std::int64_t pinned_capacity) {
    Engine engine({.device = DeviceKind::Sim, .weight_cache = 0, .bucket_size = 16 << 10});
    sim::Options options = sim::options();
    options.pinned_capacity = pinned_capacity;
    sim::install(options);
    Chain chain(engine, 40, 40, 64);
    const at::Tensor input = chain.model.input();
    for (int step = 0; step < 4; ++step) {
      sim::reset_counters();
      chain.step(input);
    }
    EXPECT_TRUE(ranks() > 1 || sim::counters().pageable_copies == 0); // Ranks may gather through the host.
    EXPECT_GT(sim::counters().uploaded_bytes, 1 << 20);
    return flat(chain.model, &engine);
  };
  ::testing::internal::CaptureStderr();
  const at::Tensor through_the_ring = result(400 << 10);
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("refused to pin"));
  EXPECT_TRUE(through_the_ring.equal(result(sim::Options().pinned_capacity)));
}

TEST_F(Simulated, RefusedPinningOnlyCostsSpeed) {
  const auto result = [&](bool pinning) {
    Engine engine(config_);
    sim::Options options = sim::options();
    options.pinned_capacity = pinning ? options.pinned_capacity : 0;
    sim::install(options);
    Chain chain(engine, 8, 8);
    chain.train(3);
    return flat(chain.model, &engine);
  };
  const at::Tensor pinned = result(true);
  ::testing::internal::CaptureStderr();
  EXPECT_TRUE(result(false).equal(pinned));
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("refused to pin"));
}

} // namespace
} // namespace dt::testing
