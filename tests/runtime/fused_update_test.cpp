// The 8-bit update on the accelerator. scripts/gpu-check runs these on a GPU, and tests/cuda on the stand-in.

#include "offload/fused_update.h"

#include <c10/util/ScopeExit.h>
#include <dlfcn.h>
#include <gmock/gmock.h>
#include <torch/nn/module.h>

#include <chrono>
#include <iostream>

#include "offload/element.h"
#include "runtime/access.h"
#include "runtime/engine_impl.h"
#include "runtime/optim/rules/adamw.h"
#include "simulator/timing.h"
#include "tests/runtime/support.h"

namespace dt::testing {
namespace {

constexpr std::int64_t kBlock = 256;
/// The noise's indices pass 2^32 within the state.
constexpr std::int64_t kFirstBlock = (1 << 24) - 3;

struct Kind {
  const char* name;
  at::ScalarType weights;
  at::ScalarType gradient;
  bool has_masters;
};

constexpr Kind kBf16{"8bit", at::kBFloat16, at::kBFloat16, true};
constexpr Kind kLoneBf16{"8bit_sr", at::kBFloat16, at::kBFloat16, false};

/// Blocks of one parameter, between two blocks that no update may touch.
struct CodedState {
  CodedState(Kind stored_as, std::int64_t blocks) : kind(stored_as) {
    const std::int64_t count = (blocks + 2) * kBlock;
    const at::Tensor weights = seeded({count}, 1).to(kind.weights);
    arrays = {weights,
              weights.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true),
              at::zeros({count}, at::kChar),
              at::zeros({count}, at::kByte),
              at::zeros({blocks + 2}),
              at::zeros({blocks + 2}),
              at::arange(kFirstBlock - 1, kFirstBlock + blocks + 1, at::kInt)};
  }

  [[nodiscard]] CodedState to(at::Device device) const {
    CodedState copy = *this;
    for (at::Tensor& array : copy.arrays) {
      array = array.to(device, array.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
    }
    return copy;
  }

  [[nodiscard]] at::Tensor inner(std::size_t array) const {
    const std::int64_t edge = arrays[array].numel() / arrays.back().numel();
    return arrays[array].slice(0, edge, -edge);
  }

  /// The sizes span forty octaves. One block is idle, one is subnormal, and one has a square that overflows.
  [[nodiscard]] at::Tensor gradient(std::int64_t seed) const {
    const std::int64_t count = inner(0).numel();
    const at::Tensor values = seeded({count}, seed).mul(seeded({count}, seed + 100).mul(5).sub(10).exp2());
    values.slice(0, 0, kBlock).zero_();
    values.slice(0, kBlock, 2 * kBlock).mul_(1e-36);
    values[2 * kBlock] = kind.gradient == at::kHalf ? 6e4 : 3e38;
    return values.to(kind.gradient);
  }

  void step_on_device(const at::Tensor& gradient, const offload::AdamWRun& settings) const {
    offload::fused_adamw_8bit({inner(kind.has_masters ? 1 : 0), kind.has_masters ? inner(0) : at::Tensor(), gradient,
                               inner(2), inner(3), inner(4), inner(5), inner(6)},
                              settings);
  }

  void step_on_host(const at::Tensor& gradient, offload::AdamWRun run) const {
    const at::Tensor rest = at::empty_like(inner(1));
    run.master = {offload::element_of(kind.weights), inner(0).data_ptr(), kind.has_masters ? rest.data_ptr() : nullptr,
                  rest.numel()};
    run.coded = {inner(2).data_ptr<std::int8_t>(), inner(3).data_ptr<std::uint8_t>(), inner(4).data_ptr<float>(),
                 inner(5).data_ptr<float>(), kFirstBlock * kBlock};
    run.gradient = gradient.data_ptr();
    run.gradient_element = offload::element_of(kind.gradient);
    if (kind.has_masters) {
      offload::store_masters(run.master, inner(1).data_ptr<float>());
    }
    offload::HostKernels(1).adamw({&run, 1});
    if (kind.has_masters) {
      offload::load_masters(run.master, inner(1).data_ptr<float>());
    }
  }

  Kind kind;
  /// Weights, masters, both moments, their scales, and the blocks' indices.
  std::vector<at::Tensor> arrays;
};

offload::AdamWRun settings_of(std::int64_t step) {
  return {.gradient_factor = 0.37,
          .lr = 1e-2,
          .beta1 = 0.9,
          .beta2 = 0.999,
          .eps = 1e-8,
          .weight_decay = 0.1,
          .step = step};
}

void expect_same_bits(const CodedState& on_device, const CodedState& on_host) {
  const CodedState fetched = on_device.to(at::kCPU);
  for (std::size_t array = 0; array < on_host.arrays.size(); ++array) {
    const at::Tensor unlike = fetched.arrays[array].view(at::kByte).ne(on_host.arrays[array].view(at::kByte));
    EXPECT_EQ(unlike.sum().item<std::int64_t>(), 0) << "bytes differ in array " << array;
  }
}

class FusedUpdate : public ::testing::Test {
 protected:
  void SetUp() override {
    if (ranks() > 1) {
      GTEST_SKIP() << "an update involves no other rank";
    }
    if (accelerator() == DeviceKind::Cuda && !offload::has_fused_gpu_kernel()) {
      GTEST_SKIP() << "dt was built without nvcc";
    }
    if (offload::supported_instruction_sets().front() == offload::InstructionSet::Portable) {
      GTEST_SKIP() << "the host's portable kernels round products that the others fuse";
    }
  }

  /// It returns an engine that keeps everything on the accelerator.
  static Engine open(Precision precision = Precision::Bf16, Offload weights = Offload::None) {
    return Engine({.offload_optimizer_device = Offload::None,
                   .offload_param_device = weights,
                   .mixed_precision = precision,
                   .device = accelerator(),
                   .bucket_size = 64 * kMiB});
  }

  /// Engines take this rule for as long as the result lives, whether or not the build has nvcc.
  template <bool Fused>
  [[nodiscard]] static auto use_rule() {
    runtime::rule_kinds().insert(runtime::rule_kinds().begin(), [](const OptimizerOptions& options) {
      return &runtime::coded_adamw_rule(options.state == StateType::EightBit, Fused);
    });
    return c10::make_scope_exit([] { runtime::rule_kinds().erase(runtime::rule_kinds().begin()); });
  }
};

TEST_F(FusedUpdate, GivesTheBitsOfTheHostsKernels) {
  const Engine engine = open();
  for (const Kind kind : {kBf16, kLoneBf16, Kind{"8bit, accumulated", at::kBFloat16, at::kFloat, true},
                          Kind{"8bit_sr, accumulated", at::kBFloat16, at::kFloat, false},
                          Kind{"fp16", at::kHalf, at::kHalf, true}, Kind{"fp32", at::kFloat, at::kFloat, false}}) {
    for (const std::int64_t blocks : {3, 8, 41}) { // A GPU takes eight blocks together.
      SCOPED_TRACE(std::string(kind.name) + " in blocks: " + std::to_string(blocks));
      const CodedState on_host(kind, blocks);
      const CodedState on_device = on_host.to(engine.device());
      for (std::int64_t step = 1; step <= 4; ++step) {
        const at::Tensor gradient = on_host.gradient(step + 1);
        on_host.step_on_host(gradient, settings_of(step));
        on_device.step_on_device(gradient.to(engine.device()), settings_of(step));
      }
      expect_same_bits(on_device, on_host);
    }
  }
}

// The state is larger than a GPU's cache, and fills all its processors many times over.
TEST_F(FusedUpdate, GivesThemAtFullLoadAndReportsItsRate) {
  if (accelerator() != DeviceKind::Cuda) {
    GTEST_SKIP() << "only a GPU runs the lanes side by side";
  }
  constexpr std::int64_t kBlocks = (1 << 17) + 5;
  constexpr std::int64_t kSteps = 11;
  const Engine engine = open();
  for (const Kind kind : {kBf16, kLoneBf16}) {
    const CodedState on_host(kind, kBlocks);
    const CodedState on_device = on_host.to(engine.device());
    const at::Tensor gradient = on_host.gradient(2);
    const at::Tensor uploaded = gradient.to(engine.device());
    const auto time_after = [&](std::int64_t first, std::int64_t last) {
      for (std::int64_t step = first; step <= last; ++step) {
        on_device.step_on_device(uploaded, settings_of(step));
      }
      static_cast<void>(uploaded[0].item());
      return std::chrono::steady_clock::now();
    };
    const auto loaded = time_after(1, 1); // The first launch loads the kernel.
    const std::chrono::duration<double> elapsed = time_after(2, kSteps) - loaded;
    const double rate = (kSteps - 1) * kBlocks * kBlock / elapsed.count() / 1e9;
    std::cout << "rate of " << kind.name << ": " << rate << " G parameters and " << rate * (kind.has_masters ? 16 : 10)
              << " GB a second\n";
    for (std::int64_t step = 1; step <= kSteps; ++step) {
      on_host.step_on_host(gradient, settings_of(step));
    }
    expect_same_bits(on_device, on_host);
  }
}

TEST_F(FusedUpdate, RefusesTensorsThatTheKernelWouldMisread) {
  const Engine engine = open();
  const CodedState state = CodedState(kBf16, 3).to(engine.device());
  const at::Tensor spare = at::zeros({6 * kBlock}, at::TensorOptions(engine.device()));
  for (const at::Tensor& gradient : {spare.narrow(0, 0, 2 * kBlock), spare.narrow(0, 1, 3 * kBlock),
                                     spare.slice(0, 0, 6 * kBlock, 2), spare.view(at::kDouble)}) {
    EXPECT_THAT([&] { state.step_on_device(gradient, settings_of(1)); },
                ::testing::ThrowsMessage<c10::Error>(::testing::HasSubstr("gradient")));
  }
}

TEST_F(FusedUpdate, AnEngineTrainsAsWithTheOperatorsOfABuildWithoutNvcc) {
  const auto train = [](StateType type, Precision precision, Offload where) {
    Engine engine = open(precision, where);
    torch::nn::Module model;
    const at::Tensor resting = model.register_parameter("resting", seeded({700}, 1));
    const at::Tensor busy = model.register_parameter("busy", seeded({20'000}, 2));
    Optimizer optimizer = engine.prepare(model, {.eps = 1e-3, .state = type});
    optimizer.set_max_grad_norm(0.1);
    for (int step = 0; step < 4; ++step) {
      const auto term = [&](const at::Tensor& weight) {
        return weight.to(at::kFloat).mul(seeded(weight.sizes(), 3 + step).to(engine.device())).sum().div(64);
      };
      engine.backward(step == 1 ? term(busy) : term(busy) + term(resting));
      EXPECT_TRUE(optimizer.step());
    }
    return at::cat({resting.detach().to(at::kFloat), busy.detach().to(at::kFloat)}).cpu();
  };
  for (const auto& [type, precision] :
       {std::pair(StateType::EightBit, Precision::Bf16), std::pair(StateType::EightBitSr, Precision::Bf16),
        std::pair(StateType::EightBit, Precision::Fp16), std::pair(StateType::EightBit, Precision::Fp32)}) {
    for (const Offload where : {Offload::None, Offload::Cpu}) {
      const auto fused = use_rule<true>();
      const at::Tensor weights = train(type, precision, where);
      const auto unfused = use_rule<false>();
      // The operators differ in fp32's last place, which tips a few draws.
      const at::Tensor alike = train(type, precision, where).isclose(weights, 0, 1e-6);
      EXPECT_GT(alike.to(at::kDouble).mean().item<double>(), 0.995);
    }
  }
}

TEST_F(FusedUpdate, ABucketTakesOneKernelAndNoScratch) {
  auto* const on_stand_in = reinterpret_cast<std::size_t (*)()>(::dlsym(RTLD_DEFAULT, "dt_stand_in_kernels"));
  if (accelerator() == DeviceKind::Cuda && on_stand_in == nullptr) {
    GTEST_SKIP() << "a real GPU does not count its kernels";
  }
  const auto launched = [&] {
    return on_stand_in != nullptr ? static_cast<std::int64_t>(on_stand_in()) : sim::counters().kernels;
  };
  const auto count = [&](StateType type) {
    Engine engine = open();
    torch::nn::Module model;
    model.register_parameter("weight", at::zeros({100'000}));
    model.register_parameter("bias", at::zeros({100}));
    const Optimizer optimizer = engine.prepare(model, {.state = type});
    runtime::TrainedBucket& trained = runtime::Access::sharded(optimizer).buckets().front();
    const std::int64_t before = launched();
    trained.state->update(
        {.segments = {{trained.bucket.shard, {}}}, .gradient_factor = 0.5, .change = trained.bucket.gate.close()});
    const auto& holdings = runtime::Access::impl(engine)->rank().memory.ledger().holdings(offload::Tier::Device);
    return std::pair(launched() - before, total(holdings, {offload::Purpose::TransferBuffers}));
  };
  for (const StateType type : {StateType::EightBit, StateType::EightBitSr}) {
    const auto fused = use_rule<true>();
    const auto [kernels, buffers] = count(type);
    const auto unfused = use_rule<false>();
    const auto [operators, buffers_with_scratch] = count(type);
    std::cout << "kernels: " << kernels << " fused, and " << operators << " with LibTorch's operators\n";
    EXPECT_EQ(kernels, 1);
    EXPECT_GE(buffers_with_scratch - buffers, 3 * 4 * 100'000);
  }
}

} // namespace
} // namespace dt::testing
