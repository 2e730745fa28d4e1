#include "runtime/policy.h"

#include <limits>

#include "dt/errors.h"

namespace dt::runtime {
namespace {

/// About a millisecond on the link, so that starting a transfer costs little beside it.
constexpr std::int64_t kBucketSize = std::int64_t{32} << 20;
/// The CPU has no link to keep busy, and holds about three buckets of gradients that wait for their sum.
constexpr std::int64_t kCpuBucketSize = std::int64_t{8} << 20;

} // namespace

Config resolve_placement(Config config) {
  config.zero_stage = config.zero_stage.value_or(3);
  config.bucket_size = config.bucket_size.value_or(config.device == DeviceKind::Cpu ? kCpuBucketSize : kBucketSize);
  for (Offload* offload : {&config.offload_optimizer_device, &config.offload_param_device}) {
    if (*offload == Offload::Auto) {
      *offload = Offload::Cpu;
    }
  }
  if (config.offload_activation_device == Offload::Auto) {
    config.offload_activation_device = Offload::None;
  }
  return config;
}

Policy policy_for(const Config& resolved, int ranks) {
  const int stage = ranks > 1 ? resolved.zero_stage.value_or(0) : 0; // One rank has nothing to share out.
  const bool weights_offloaded = resolved.offload_param_device != Offload::None;
  const bool state_offloaded = resolved.offload_optimizer_device != Offload::None;
  const bool accumulate_locally =
      ranks > 1 && stage < 2 && !state_offloaded && resolved.gradient_accumulation_steps > 1;
  // The CPU has only one memory, in which the host's update is the faster and the smaller.
  const bool cpu_updates = resolved.device == DeviceKind::Cpu && !accumulate_locally;
  const bool update_on_host = state_offloaded || cpu_updates;
  const bool weights_on_disk = resolved.offload_param_device == Offload::Nvme;
  const bool state_on_disk = resolved.offload_optimizer_device == Offload::Nvme;
  if ((weights_on_disk || state_on_disk) && resolved.nvme_path.empty()) {
    throw InputError("offloading to nvme needs a folder. Pass --nvme_path, on a fast local disk, or offload to cpu.");
  }
  if (weights_on_disk && !state_offloaded) {
    throw InputError(
        "weights on a disk are updated on the host. With --offload_param_device nvme, pass --offload_optimizer_device "
        "cpu or nvme.");
  }
  const bool permanent = !weights_offloaded && stage < 3;
  return {// Offloaded frozen weights exist once for each machine, and so need no gather.
          .frozen = {.sliced = stage == 3 && !weights_offloaded,
                     .on_host = weights_offloaded,
                     .on_device = !weights_offloaded,
                     .permanent = permanent},
          .trained = {.sliced = stage >= 1,
                      .on_host = (weights_offloaded || update_on_host) && !weights_on_disk,
                      .on_device = !weights_offloaded && !(permanent && update_on_host) && !cpu_updates,
                      .permanent = permanent},
          .update_on_host = update_on_host,
          .accumulate_locally = accumulate_locally,
          .bucket_size = resolved.bucket_size.value_or(kBucketSize),
          .frozen_host_memory = weights_on_disk ? resolved.frozen_host_memory.value_or(0) : resolved.frozen_host_memory,
          .uses_disk = weights_on_disk || state_on_disk,
          .state_host_memory =
              state_on_disk ? resolved.optimizer_host_memory.value_or(0) : std::numeric_limits<std::int64_t>::max(),
          .nvme_path = resolved.nvme_path};
}

} // namespace dt::runtime
