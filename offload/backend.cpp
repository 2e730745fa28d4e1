#include "offload/backend.h"

#include <c10/core/AllocatorConfig.h>

#include "simulator/simulator.h"
#include "simulator/timing.h"

namespace dt::offload {

Backend open_cpu(const BackendRequest& request) {
  return {.device = c10::kCPU, .budget = request.budget};
}

Backend open_simulator(const BackendRequest& request) {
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
  options.shapes_only = options.shapes_only || request.hollow;
  return {.device = sim::install(options),
          .budget = options.capacity,
          .pin = sim::register_host_memory,
          .unpin = sim::unregister_host_memory,
          .clock = {sim::host_time, sim::advance_host_time,
                    [](std::int64_t bytes) { sim::spend_host_update(bytes / kHostUpdateBytes); }, sim::spend_disk,
                    sim::spend_staging},
          .hollow = request.hollow,
          .architecture = {options.profile.compute_capability, options.profile.multiprocessors},
          .why_fragmenting = why_settings_fragment()};
}

std::string why_settings_fragment() {
  namespace settings = c10::CachingAllocator;
  const std::string given = settings::getAllocatorSettings();
  return given.empty() || settings::AcceleratorAllocatorConfig::use_expandable_segments()
             ? ""
             : "the allocator's settings (" + given + ") do not have expandable_segments:True";
}

} // namespace dt::offload
