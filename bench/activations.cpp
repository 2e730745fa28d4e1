// What keeping recomputation's inputs on the host saves and costs, on a simulated GPU with shapes only.

#include <ATen/ops/empty.h>
#include <ATen/ops/gelu.h>
#include <dt/engine.h>
#include <dt/recompute.h>
#include <fmt/format.h>

#include <utility>

#include "simulator/simulator.h"
#include "simulator/timing.h"

namespace {

constexpr std::int64_t kWidth = 3072;
constexpr int kBlocks = 57;
constexpr double kMiB = 1 << 20;

void run(const char* card, std::int64_t tokens, dt::Offload where) {
  dt::sim::install({.profile = dt::sim::profile_named(card), .shapes_only = true});
  dt::Engine engine({.device = dt::DeviceKind::Sim, .offload_activation_device = where});
  const auto options = at::device(engine.device()).dtype(at::kBFloat16);
  // All blocks share these, so that the peak is nearly all activations.
  const at::Tensor up = at::empty({kWidth, 4 * kWidth}, options);
  const at::Tensor down = at::empty({4 * kWidth, kWidth}, options);
  const auto block = [&](const std::vector<at::Tensor>& inputs) {
    return std::vector{inputs[0].add(at::gelu(inputs[0].mm(up)).mm(down))};
  };
  double seconds = 0;
  for (int step = 0; step < 2; ++step) {
    const double start = dt::sim::host_time();
    at::Tensor x = at::empty({tokens, kWidth}, options).requires_grad_();
    for (int index = 0; index < kBlocks; ++index) {
      x = dt::recompute(block, {x})[0];
    }
    const at::Tensor loss = x.mean();
    loss.backward();
    loss.item();
    seconds = dt::sim::host_time() - start;
  }
  dt::MemoryReport memory = engine.memory();
  fmt::print("{:<10}{:>7}{:>8}{:>12.0f}{:>10.0f}{:>9.1f}\n", card, tokens,
             where == dt::Offload::Cpu ? "host" : "device",
             static_cast<double>(memory.peak_device_bytes.value_or(0)) / kMiB,
             static_cast<double>(memory.host["activations"]) / kMiB, seconds * 1e3);
}

} // namespace

int main() {
  fmt::print("{:<10}{:>7}{:>8}{:>12}{:>10}{:>9}\n", "card", "tokens", "inputs", "device MiB", "host MiB", "step ms");
  for (const auto& [card, tokens] : {std::pair("rtx-3060", 4608), std::pair("rtx-4090", 1536)}) {
    run(card, tokens, dt::Offload::None);
    run(card, tokens, dt::Offload::Cpu);
  }
}
