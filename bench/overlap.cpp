// How well a step with paged weights overlaps its transfers, arithmetic and host update, in modelled time.
//
// A trained model feeds a frozen one, as a ControlNet does, on a simulated GPU too small for either. The step's
// modelled time is compared with a lower bound: the busiest of compute, upload and download, plus the part of the host
// update that the next forward cannot hide. Exits with 1 if a case is more than a tenth above its bound.

#include <ATen/ops/gelu.h>
#include <dt/empty.h>
#include <dt/engine.h>
#include <dt/recompute.h>
#include <fmt/format.h>
#include <torch/nn/modules/linear.h>

#include <algorithm>
#include <array>

#include "simulator/simulator.h"
#include "simulator/timing.h"

namespace {

constexpr std::int64_t kWidth = 3072;
constexpr int kTrainedBlocks = 2;
constexpr int kFrozenBlocks = 24;
constexpr std::int64_t kBudget = std::int64_t{900} << 20;
constexpr double kGoal = 1.10;

/// Feed-forward blocks of FLUX's width, each recomputed in backward.
struct Blocks : torch::nn::Module {
  explicit Blocks(int count) {
    const dt::BuildEmpty empty;
    for (int index = 0; index < count; ++index) {
      layers.push_back({register_module(fmt::format("{}_up", index), torch::nn::Linear(kWidth, 2 * kWidth)),
                        register_module(fmt::format("{}_down", index), torch::nn::Linear(2 * kWidth, kWidth))});
    }
  }

  at::Tensor forward(at::Tensor x) {
    for (auto& layer : layers) {
      const auto block = [&layer](const std::vector<at::Tensor>& inputs) {
        return std::vector{inputs[0] + layer[1](at::gelu(layer[0](inputs[0])))};
      };
      x = dt::recompute(block, {x})[0];
    }
    return x;
  }

  /// Nothing is computed, so any values do.
  [[nodiscard]] dt::ModelOptions zeros() const {
    dt::Weights weights;
    for (const auto& item : named_parameters()) {
      const std::vector<std::int64_t> shape = item.value().sizes().vec();
      weights.set(item.key(), {shape, at::kBFloat16, [shape] { return at::zeros(shape, at::kBFloat16); }, "zeros"});
    }
    return {.weights = weights};
  }

  [[nodiscard]] double parameter_count() const {
    return static_cast<double>(layers.size()) * ((4.0 * kWidth * kWidth) + (3 * kWidth));
  }

  std::vector<std::array<torch::nn::Linear, 2>> layers;
};

struct Case {
  const char* name;
  const char* card;
  std::int64_t tokens;
};

bool run(const Case& given, const std::string& trace) {
  const dt::sim::Profile& card = dt::sim::profile_named(given.card);
  dt::sim::install({.profile = card, .shapes_only = true});
  dt::Engine engine({.zero_stage = 3,
                     .offload_optimizer_device = dt::Offload::Cpu,
                     .offload_param_device = dt::Offload::Cpu,
                     .mixed_precision = dt::Precision::Bf16,
                     .device = dt::DeviceKind::Sim,
                     .device_memory = kBudget + (given.tokens * kWidth * 2 * (kFrozenBlocks + 16)),
                     .trace = trace});
  Blocks frozen(kFrozenBlocks);
  Blocks trained(kTrainedBlocks);
  engine.manage(frozen, frozen.zeros());
  dt::Optimizer optimizer = engine.prepare(trained, {}, trained.zeros());
  const at::Tensor input = at::empty({given.tokens, kWidth}, at::device(engine.device()).dtype(at::kBFloat16));
  const auto train = [&](int steps) {
    for (int step = 0; step < steps; ++step) {
      engine.backward(frozen.forward(trained.forward(input)).mean());
      optimizer.step();
    }
  };

  constexpr int kSteps = 4;
  train(3);
  dt::sim::reset_counters();
  const double start = dt::sim::host_time();
  train(kSteps);
  const double step = (dt::sim::host_time() - start) / kSteps;

  dt::sim::Counters counters = dt::sim::counters();
  const double compute = counters.busy_seconds[0] / kSteps;
  // Not what was uploaded but the least that could be: the weights twice, less what fits at each change of direction.
  auto held = engine.memory().device;
  const auto resident = static_cast<double>(held["paged weights"] + held["cached weights"]);
  const double weights = 2 * (frozen.parameter_count() + trained.parameter_count());
  const double upload = 2 * (weights - resident) / card.upload_bytes;
  const double download = static_cast<double>(counters.downloaded_bytes) / card.download_bytes / kSteps;
  // The frozen model waits for the trained one, so only the trained one's forward runs beside the update.
  const double update = trained.parameter_count() / card.host_update_elements;
  const double own_forward =
      std::max(2 * trained.parameter_count() * static_cast<double>(given.tokens) / card.half_flops,
               2 * trained.parameter_count() / card.upload_bytes);
  const double exposed = std::max(update - own_forward, 0.0);
  const double bound = std::max({compute, upload, download}) + exposed;
  fmt::print("{:<14}{:<10}{:>7}{:>9.1f}{:>9.1f}{:>10.1f}{:>9.1f}{:>9.1f}{:>9.1f}{:>8.3f}\n", given.name, given.card,
             given.tokens, compute * 1e3, upload * 1e3, download * 1e3, exposed * 1e3, bound * 1e3, step * 1e3,
             step / bound);
  return step <= kGoal * bound;
}

} // namespace

int main(int argc, char** argv) {
  fmt::print("Modelled milliseconds for each step; the goal is a ratio of at most {:.2f}.\n", kGoal);
  fmt::print("{:<14}{:<10}{:>7}{:>9}{:>9}{:>10}{:>9}{:>9}{:>9}{:>8}\n", "case", "card", "tokens", "compute", "upload",
             "download", "update", "bound", "step", "ratio");
  bool met = true;
  for (const Case& given : {Case{"compute-bound", "rtx-3060", 4608}, Case{"link-bound", "rtx-4090", 512}}) {
    met = run(given, argc > 1 ? fmt::format("{}/{}.json", argv[1], given.name) : "") && met;
  }
  return met ? 0 : 1;
}
