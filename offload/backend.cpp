#include "offload/backend.h"

#include "simulator/simulator.h"
#include "simulator/timing.h"

namespace dt::offload {
namespace {

/// A profile's update rate is for bf16: 12 bytes of state read and written, and 2 of gradient read.
constexpr std::int64_t kBytesPerUpdate = 26;

} // namespace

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
  options.capacity = request.budget.value_or(options.capacity);
  options.shapes_only = options.shapes_only || request.hollow;
  return {.device = sim::install(options),
          .budget = options.capacity,
          .pin = sim::register_host_memory,
          .unpin = sim::unregister_host_memory,
          .clock = {sim::host_time, sim::advance_host_time,
                    [](std::int64_t bytes) { sim::spend_host_update(bytes / kBytesPerUpdate); }, sim::spend_disk,
                    sim::spend_staging},
          .hollow = request.hollow,
          .compute_capability = options.profile.compute_capability};
}

} // namespace dt::offload
