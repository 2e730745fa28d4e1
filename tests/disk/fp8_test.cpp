// Frozen weights in fp8, beside the plain run with the same rounded values.

#include <cmath>

#include "simulator/simulator.h"
#include "simulator/timing.h"
#include "tests/disk/fixture.h"

namespace dt::testing {
namespace {

using ::testing::AllOf;

/// Rounds the matrices as docs/memory.md says, a block at a time.
void round_to_fp8(Stack& model) {
  const torch::NoGradGuard no_grad;
  for (torch::nn::Linear& layer : model.layers) {
    for (const at::Tensor& block : layer->weight.view(-1).split(256)) {
      const double scale = std::exp2(std::ceil(std::log2(block.abs().max().item<double>() / 448)));
      block.copy_(block.div(scale).to(at::kFloat8_e4m3fn).to(at::kFloat).mul(scale));
    }
  }
}

TEST_F(Disk, Fp8IsTheSameInEveryPlacementAndHalvesTheWeights) {
  constexpr int kDepth = 9;
  constexpr std::int64_t kWidth = 190; // The last block is not whole.
  Stack rounded(kDepth, kWidth);
  const ModelOptions exact = saved(rounded, "exact");
  round_to_fp8(rounded);
  EXPECT_THAT(largest_difference(flat(rounded), flat(Stack(kDepth, kWidth))) * std::sqrt(kWidth),
              AllOf(::testing::Gt(0.01), ::testing::Le(1.0 / 16)));
  const ModelOptions reference = saved(rounded, "rounded");

  const std::vector<Config> all = placements(accelerator());
  for (Config config : {all[0], all[12], paging_config(), in_files(), placements(DeviceKind::Cpu)[12]}) {
    config.mixed_precision = config.device == DeviceKind::Cpu ? Precision::Fp16 : Precision::Bf16;
    SCOPED_TRACE(describe(config));
    std::int64_t bytes = 0;
    const auto run = [&](ModelOptions options, bool fp8) {
      Engine engine(config);
      Stack frozen(kDepth, kWidth);
      Stack model(1, kWidth);
      options.store_as_fp8 = fp8;
      engine.manage(frozen, options);
      Optimizer optimizer = engine.prepare(model, {}, {.store_as_fp8 = fp8}); // What is trained stays as it is.
      if (rank() == 0) {
        frozen.loss();
      }
      MemoryReport report = engine.memory();
      bytes = report.host["frozen weights"] + report.device["frozen weights"];
      return at::cat({train(engine, frozen, model, optimizer, 2), flat(frozen, &engine)});
    };
    const at::Tensor plain = run(reference, false);
    const std::int64_t wide = bytes;
    EXPECT_TRUE(run(exact, true).equal(plain));
    EXPECT_LE(bytes, wide * 6 / 10);
    EXPECT_TRUE(config.frozen_host_memory || run({}, true).equal(plain));
  }
}

TEST_F(Disk, Fp8FilesLoseNothingAndFp8WeightsTakeWrites) {
  const ModelOptions options = saved(Stack(3, 128), "fp8", at::kFloat8_e4m3fn);
  for (const Config& config : {paging_config(), in_files(), placements(accelerator())[12]}) {
    for (const bool fp8 : {false, true}) {
      Engine engine(config);
      Stack frozen(3, 128);
      engine.manage(frozen, {.weights = options.weights, .store_as_fp8 = fp8});
      const at::Tensor expected = flat(Stack(3, 128)).to(at::kFloat8_e4m3fn).to(at::kFloat);
      EXPECT_TRUE(flat(frozen, &engine).equal(expected));
      frozen.layers[0]->weight[0].fill_(0.5);
      expected.slice(0, 0, 128).fill_(0.5);
      EXPECT_TRUE(flat(frozen, &engine).equal(expected));
      EXPECT_TRUE(frozen.layers[0]->weight.cpu().flatten().equal(expected.slice(0, 0, 128 * 128)));
    }
  }
}

/// A simulated GPU on which converting a bucket takes seven eighths as long as uploading one, and launches are free.
class Conversions : public ::testing::Test {
 protected:
  static constexpr int kDepth = 24;
  static constexpr std::int64_t kWidth = 128;
  static constexpr double kLinkRate = 1e9;

  void SetUp() override {
    if (accelerator() != DeviceKind::Sim || ranks() > 1) {
      GTEST_SKIP() << "it reads the modelled time of one simulated device";
    }
    sim::install({.profile = {.memory_bytes = 8 * kLinkRate, .upload_bytes = kLinkRate, .launch_seconds = 0}});
    config_.mixed_precision = Precision::Bf16;
    config_.bucket_size = 33 * kKiB; // One layer.
  }
  void TearDown() override {
    if (accelerator() == DeviceKind::Sim) {
      sim::install();
    }
  }

  /// The modelled time of a pass that the pager has seen before, over that of its uploads alone.
  static double time_over_uploads(Engine& engine, const std::function<at::Tensor()>& pass) {
    pass();
    pass();
    engine.trim();
    sim::reset_counters();
    const double start = sim::host_time();
    pass().sum().item();
    return (sim::host_time() - start) * kLinkRate / static_cast<double>(sim::counters().uploaded_bytes);
  }

  Config config_ = paging_config();
};

TEST_F(Conversions, WideningFp8HoldsNoUploadUp) {
  Engine engine(config_);
  Stack frozen(kDepth, kWidth);
  engine.manage(frozen, {.store_as_fp8 = true});
  const at::Tensor input = frozen.input(0, 1);
  EXPECT_LT(time_over_uploads(engine, [&] { return frozen.forward(input); }), 1.1);
}

TEST_F(Conversions, RoundingMastersHoldsNoUploadUp) {
  config_.offload_optimizer_device = Offload::None;
  Engine engine(config_);
  Stack frozen(kDepth, kWidth);
  Stack model(kDepth, kWidth);
  engine.manage(frozen);
  const Optimizer optimizer = engine.prepare(model, {});
  const at::Tensor input = frozen.input(0, 1);
  const auto in_turns = [&] {
    at::Tensor x = input;
    for (int index = 0; index < kDepth; ++index) {
      x = model.layers[index](frozen.layers[index](x));
    }
    return x;
  };
  EXPECT_LT(time_over_uploads(engine, in_turns), 1.1);
}

} // namespace
} // namespace dt::testing
