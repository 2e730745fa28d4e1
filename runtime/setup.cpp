#include "runtime/setup.h"

#include <fmt/format.h>

#include <string>

#include "dt/errors.h"
#include "dt/rehearsal.h"
#include "offload/host_limit.h"
#include "runtime/plan/venue.h"
#include "runtime/policy.h"

namespace dt::runtime {
namespace {

using offload::Tier;

std::int64_t held(const offload::Ledger& ledger, Tier tier, std::initializer_list<const char*> names) {
  auto holdings = ledger.holdings(tier);
  std::int64_t bytes = 0;
  for (const char* name : names) {
    bytes += holdings[name];
  }
  return bytes;
}

std::string device_remedy(const Config& config, const offload::Ledger& ledger) {
  const std::int64_t state = held(ledger, Tier::Device, {"optimizer state", "gradients"});
  const std::int64_t weights = held(ledger, Tier::Device, {"frozen weights", "trained weights"});
  if (const std::int64_t cache = held(ledger, Tier::Device, {"cached weights"}); cache > 0) {
    return fmt::format("This work needs more than the step that was measured. Pass --weight_cache 0 to free {}.",
                       offload::format_bytes(cache));
  }
  if (state > weights) {
    return "Pass --offload_optimizer_device cpu to keep the optimizer state and gradients in host memory.";
  }
  if (config.offload_param_device == Offload::None) {
    return "Pass --offload_param_device cpu to keep the weights in host memory.";
  }
  if (held(ledger, Tier::Device, {"paged weights"}) == 0) { // It is dt's own buffers that do not fit.
    return "Pass a smaller --bucket_size, or raise --device_memory: paging needs room for twice the largest parameter.";
  }
  return "Weights and optimizer state are already offloaded. Recompute activations (--gradient_checkpointing), use a "
         "smaller batch with more --gradient_accumulation_steps, or raise --device_memory.";
}

std::string host_remedy(const Config& config, int ranks, const offload::Ledger& ledger) {
  if (2 * held(ledger, Tier::Host, {"frozen weights"}) > ledger.total(Tier::Host)) {
    return "Pass a smaller --frozen_host_memory to leave more frozen weights in their files, or raise --host_memory.";
  }
  if (ranks > 1 && config.zero_stage == 0) {
    return "Pass --zero_stage 3 to share the optimizer state out among the ranks.";
  }
  if (config.mixed_precision == Precision::Fp32) {
    return "Pass --mixed_precision bf16 to halve the weights, or raise --host_memory.";
  }
  return "Raise --host_memory, keep the optimizer state on disk with --offload_optimizer_device nvme, or keep more on "
         "the device with --offload_param_device none or --offload_optimizer_device none.";
}

} // namespace

comm::World open_world() {
  if (rehearsing()) {
    const Venue venue = Venue::of_rehearsal();
    return comm::World::rehearsal(venue.ranks, venue.local_ranks);
  }
  return {};
}

offload::Backend open_backend(const Config& config, const comm::World& world) {
  config.validate();
  if (rehearsing()) {
    return offload::open_simulator(
        {.budget = config.device_memory, .card = Venue::of_rehearsal().card, .hollow = true});
  }
  check_card(config.card);
  const offload::BackendRequest request{config.device_memory, world.local_rank(), world.local_size(), config.card};
  if (config.device == DeviceKind::Sim) {
    return offload::open_simulator(request);
  }
  if (config.device == DeviceKind::Cpu) {
    return offload::open_cpu(request);
  }
  const auto obstacle = offload::cuda_unavailable();
  if (obstacle && config.device == DeviceKind::Cuda) {
    throw InputError(
        fmt::format("--device cuda cannot be used: {}. Pass --device cpu, or --device sim for a simulated "
                    "card.",
                    obstacle->reason));
  }
  if (obstacle && obstacle->surprising && world.local_rank() == 0) {
    fmt::print(stderr, "dt: running on the CPU, because CUDA cannot be used: {}.\n", obstacle->reason);
  }
  return obstacle ? offload::open_cpu(request) : offload::open_cuda(request);
}

Config resolve(Config config, const offload::Backend& backend) {
  if (config.device == DeviceKind::Auto) {
    const bool cpu = rehearsing() ? Venue::of_rehearsal().on_cpu() : backend.device.is_cpu();
    config.device = cpu ? DeviceKind::Cpu : DeviceKind::Cuda;
  }
  config.device_memory = backend.budget;
  if (!config.host_memory) {
    config.host_memory = offload::available_host_memory();
  }
  return resolve_placement(config);
}

offload::MemoryOptions memory_options(const Config& resolved, const comm::World& world) {
  return {.host_budget = resolved.host_memory.value_or(0) / world.local_size(),
          .who = fmt::format("rank {} of {}", world.rank(), world.size()),
          .remedy = [resolved, ranks = world.size()](Tier tier, const offload::Ledger& ledger) {
            return tier == Tier::Device ? device_remedy(resolved, ledger) : host_remedy(resolved, ranks, ledger);
          }};
}

} // namespace dt::runtime
