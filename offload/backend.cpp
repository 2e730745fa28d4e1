#include "offload/backend.h"

#include <c10/core/AllocatorConfig.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <cstdlib>

#include "offload/shortage.h"
#include "simulator/cuda_card.h"
#include "simulator/simulator.h"
#include "simulator/timing.h"

namespace dt::offload {

Backend open_cpu(const BackendRequest& request) {
  return {.device = c10::kCPU, .budget = request.budget, .works_in_place = true};
}

Backend open_simulator(const BackendRequest& request) {
  if (sim::cuda_value_bytes() > 0) { // The launcher has given the stand-in the GPU's size.
    const bool is_toy = request.budget && *request.budget <= kLargestToyGpu;
    return open_cuda({.budget = is_toy ? request.budget : std::nullopt, .is_toy = is_toy});
  }
  sim::Options options = sim::options();
  options.capacity = sim::Options{}.capacity;
  if (!request.card.empty()) {
    options.profile = sim::profile_named(request.card);
    options.capacity = options.profile.capacity;
  }
  if (request.architecture.compute_capability > 0) {
    options.profile.compute_capability = request.architecture.compute_capability;
    options.profile.multiprocessors = request.architecture.multiprocessors;
  }
  options.profile.host_update_elements /= request.host_sharers;
  options.capacity = request.budget.value_or(options.capacity);
  sim::on_shortage(relieve);
  return {.device = sim::install(options),
          .budget = options.capacity,
          .pin = sim::register_host_memory,
          .unpin = sim::unregister_host_memory,
          .clock = {sim::host_time, sim::advance_host_time,
                    [](std::int64_t bytes) { sim::spend_host_update(bytes / kHostUpdateBytes); }, sim::spend_disk,
                    sim::spend_staging, /*is_modelled=*/true},
          .architecture = {options.profile.compute_capability, options.profile.multiprocessors},
          .why_fragmenting = why_settings_fragment(),
          .refusals = [] { return c10::getDeviceAllocator(c10::kPrivateUse1)->getDeviceStats(0).num_ooms; }};
}

std::int64_t budget_within(std::int64_t free_bytes) {
  constexpr std::int64_t kOutsideAllocator = std::int64_t{768} << 20;
  return std::max(free_bytes - kOutsideAllocator, free_bytes / 2);
}

std::string allocator_settings() {
  const std::string given = c10::CachingAllocator::getAllocatorSettings();
  const char* shadowed = std::getenv("PYTORCH_ALLOC_CONF"); // LibTorch prefers even an empty PYTORCH_CUDA_ALLOC_CONF.
  return given.empty() && shadowed != nullptr ? shadowed : given;
}

std::string why_settings_fragment() {
  const std::string given = allocator_settings();
  return given.empty() || c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments()
             ? ""
             : "you have set the allocator (" + given + "), and that does not turn them on";
}

} // namespace dt::offload
