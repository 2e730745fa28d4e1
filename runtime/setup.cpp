#include "runtime/setup.h"

#include <ATen/Context.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <iostream>
#include <mutex>
#include <set>
#include <string>

#include "dt/errors.h"
#include "offload/host_limit.h"
#include "partition/placement.h"
#include "simulator/cuda_card.h"
#include "simulator/profile.h"

namespace dt::runtime {
namespace {

using offload::Purpose;
using offload::Tier;

std::int64_t held(const offload::Ledger& ledger, Tier tier, std::initializer_list<Purpose> purposes) {
  return total(ledger.holdings(tier), purposes);
}

/// With weights and optimizer state offloaded, what is left are dt's buffers and the work of a step.
std::string last_device_remedy(const Config& asked, const Config& config, const offload::Ledger& ledger,
                               bool moves_saved) {
  std::vector<std::string> remedies;
  if (moves_saved && asked.offload_activation_device == Offload::None) {
    remedies.emplace_back("leave --offload_activation_device none out, so that saved activations can go to the host");
  } else if (!moves_saved && config.offload_activation_device != Offload::Cpu) {
    remedies.emplace_back("recompute activations (--gradient_checkpointing) unless you do");
  }
  if (asked.bucket_size && 4 * ledger.total(Tier::Device) > config.device_memory) {
    remedies.emplace_back("pass a smaller --bucket_size");
  }
  if (asked.device_memory && asked.device_memory == config.device_memory) {
    remedies.emplace_back("raise --device_memory");
  }
  remedies.emplace_back("make each sample or micro-batch smaller");
  return fmt::format(
      "Weights and optimizer state are already offloaded{}. What helps: {}.",
      moves_saved && asked.offload_activation_device != Offload::None ? ", and so are saved activations" : "",
      fmt::join(remedies, ", or "));
}

std::string device_remedy(const Config& asked, const Config& config, const offload::Ledger& ledger, bool moves_saved) {
  const std::int64_t state = held(ledger, Tier::Device, {Purpose::OptimizerState, Purpose::Gradients});
  const std::int64_t weights = held(ledger, Tier::Device, {Purpose::FrozenWeights, Purpose::TrainedWeights});
  if (const std::int64_t cache = held(ledger, Tier::Device, {Purpose::CachedWeights}); cache > 0) {
    return fmt::format("This work needs more than the step that was measured. Pass --weight_cache 0 to free {}.",
                       format_bytes(cache));
  }
  if (state > weights) {
    return "Pass --offload_optimizer_device cpu to keep the optimizer state and gradients in host memory.";
  }
  if (config.offload_param_device == Offload::None) {
    return "Pass --offload_param_device cpu to keep the weights in host memory.";
  }
  if (held(ledger, Tier::Device, {Purpose::PagedWeights}) == 0) { // It is dt's own buffers that do not fit.
    return "Pass a smaller --bucket_size, or raise --device_memory: paging needs room for twice the largest parameter.";
  }
  return last_device_remedy(asked, config, ledger, moves_saved);
}

std::string host_remedy(const Config& config, int ranks, const offload::Ledger& ledger) {
  if (2 * held(ledger, Tier::Host, {Purpose::FrozenWeights}) > ledger.total(Tier::Host)) {
    return "Pass a smaller --frozen_host_memory to leave more frozen weights in their files, or raise --host_memory.";
  }
  if (2 * held(ledger, Tier::Host, {Purpose::Activations}) > ledger.total(Tier::Host)) {
    return "Recompute activations unless you do, make each sample or micro-batch smaller, or raise --host_memory.";
  }
  if (ranks > 1 && config.zero_stage == 0) {
    return "Pass --zero_stage 3 to share the optimizer state out among the ranks.";
  }
  if (config.mixed_precision == Precision::Fp32) {
    return "Pass --mixed_precision bf16 (fp16 before Ampere) to halve the weights, or raise --host_memory.";
  }
  return "Raise --host_memory, keep the optimizer state on disk with --offload_optimizer_device nvme, or keep more on "
         "the device with --offload_param_device none or --offload_optimizer_device none.";
}

[[noreturn]] void refuse_cuda(const offload::CudaObstacle& obstacle) {
  if (obstacle.remedy.empty()) {
    throw InputError(fmt::format(
        "--device cuda cannot be used: {}. Pass --device cpu, or --device sim for a simulated GPU.", obstacle.reason));
  }
  throw InputError(fmt::format("{}. {}. To train on the CPU, pass --device cpu.", obstacle.reason, obstacle.remedy));
}

/// Collective. A machine with a GPU that does not work is refused, so that nobody trains on its CPU by surprise.
offload::Backend open_device(const Config& config, comm::World& world) {
  const bool simulates_cuda = sim::cuda_value_bytes() > 0;
  const bool wants_gpu = config.device == DeviceKind::Auto || config.device == DeviceKind::Cuda ||
                         (config.device == DeviceKind::Sim && simulates_cuda);
  std::optional<offload::CudaObstacle> obstacle = wants_gpu ? offload::cuda_unavailable() : std::nullopt;
  offload::CudaCard card;
  if (wants_gpu && !obstacle) {
    card = offload::take_cuda_card(world.local_size() > 1 ? std::optional(world.local_rank()) : std::nullopt);
    obstacle = card.obstacle;
  }
  if (obstacle && (config.device == DeviceKind::Cuda || !obstacle->remedy.empty())) {
    refuse_cuda(*obstacle);
  }
  const offload::BackendRequest request{
      .budget = config.device_memory,
      .sharers = static_cast<int>(std::ranges::count(world.all_gather_text(card.uuid), card.uuid)),
      .card = config.card};
  if (config.device == DeviceKind::Sim) {
    return offload::open_simulator(request);
  }
  return card.uuid.empty() ? offload::open_cpu(request) : offload::open_cuda(request);
}

void check_card(const std::string& name) {
  try {
    if (!name.empty()) {
      static_cast<void>(sim::profile_named(name));
    }
  } catch (const std::invalid_argument& error) {
    throw InputError(
        fmt::format("--card: {}. For another GPU, pass the nearest, and its --device_memory.", error.what()));
  }
}

void make_deterministic() {
  at::Context& context = at::globalContext();
  context.setDeterministicAlgorithms(true, /*warn_only=*/false);
  context.setDeterministicCuDNN(true);
  context.setDeterministicFillUninitializedMemory(false); // It only finds bugs, for a kernel in each allocation.
}

} // namespace

void say_once(const comm::World& world, const std::string& text) {
  static std::mutex mutex;
  static std::set<std::string> said;
  const std::scoped_lock lock(mutex);
  if (world.rank() == 0 && said.insert(text).second) {
    std::cerr << fmt::format("dt: {}\n", text);
  }
}

PlatformChooser& platform_chooser() {
  static PlatformChooser chooser = [] { return std::make_unique<Platform>(); };
  return chooser;
}

offload::Backend Platform::open_backend(const Config& config, comm::World& world) const {
  check_card(config.card);
  offload::Backend backend = open_device(config, world);
  const int capability = backend.architecture.compute_capability;
  if (config.mixed_precision == Precision::Bf16 && !backend.device.is_cpu() && capability < 80) {
    say_once(world, fmt::format("a GPU of compute capability {}.{} has no bf16 arithmetic, so convolutions and "
                                "attention take slow paths that need gigabytes more. Pass --mixed_precision fp16.",
                                capability / 10, capability % 10));
  }
  if (backend.device.is_cuda() && config.device != DeviceKind::Sim && config.device_memory > backend.budget) {
    say_once(world, fmt::format("--device_memory is more than the GPU has free for a rank, so the budget is {}.",
                                format_bytes(*backend.budget)));
  }
  if (config.gradient_queue > 0 &&
      (config.gradient_accumulation_steps == 1 || config.offload_optimizer_device == Offload::None)) {
    say_once(world, "--gradient_queue is needed only where the host adds up micro-batches.");
  }
  if (!config.nvme_path.empty() && config.device_update_share > 0) {
    say_once(world, "a plan keeps no state under --nvme_path, since --device_update_share needs it in host memory.");
  }
  if (!backend.why_fragmenting.empty()) {
    say_once(world, fmt::format("expandable segments are off, since {}. Less fits the GPU without them.",
                                backend.why_fragmenting));
  }
  return backend;
}

const Config& adopt(const Config& config) {
  config.validate();
  if (config.deterministic) {
    make_deterministic();
  }
  return config; // NOLINT(bugprone-return-const-ref-from-parameter): the engine copies it at once.
}

Config resolve(Config config, const Platform& platform, const offload::Backend& backend) {
  if (config.device == DeviceKind::Auto) {
    config.device = platform.is_cpu(backend) ? DeviceKind::Cpu : DeviceKind::Cuda;
  }
  config.device_memory = backend.budget;
  if (!config.bucket_size && backend.budget && config.device != DeviceKind::Cpu) {
    config.bucket_size = partition::bucket_size_for(*backend.budget);
  }
  if (!config.host_memory) {
    config.host_memory = offload::available_host_memory();
  }
  return partition::resolve_placement(config);
}

offload::MemoryOptions memory_options(const Config& asked, const Config& resolved, const comm::World& world,
                                      const Platform& platform, std::function<bool()> moves_saved_tensors) {
  return {.host_budget = resolved.host_memory.value_or(0) / world.local_size(),
          .overcommits = platform.overcommits(),
          .who = fmt::format("rank {} of {}", world.rank(), world.size()),
          .remedy = [asked, resolved, ranks = world.size(), moves = std::move(moves_saved_tensors)](
                        Tier tier, const offload::Ledger& ledger) {
            return tier == Tier::Device ? device_remedy(asked, resolved, ledger, moves())
                                        : host_remedy(resolved, ranks, ledger);
          }};
}

} // namespace dt::runtime
