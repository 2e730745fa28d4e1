#include "runtime/plan/hardware_budget.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>

#include "simulator/profile.h"

namespace dt::runtime {
namespace {

constexpr std::int64_t kGiB = std::int64_t{1} << 30;
constexpr std::int64_t kUnlimited = std::int64_t{1} << 50;
/// This part of the budget stays free, half for cuDNN's workspaces and half for what the rehearsal gets wrong.
constexpr std::int64_t kSlackDivisor = 16;
/// On a small budget, cuBLAS's workspaces and the allocator's pages of 20 MiB need more than that.
constexpr std::int64_t kLeastSlack = std::int64_t{112} << 20;
/// The code of the kernels that a step runs, batches that are read ahead, and what the heap keeps.
constexpr std::int64_t kWorkingMemory = std::int64_t{128} << 20;

std::int64_t resident_bytes() {
  std::int64_t size = 0;
  std::int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> size >> pages;
  return pages * ::sysconf(_SC_PAGESIZE);
}

} // namespace

HardwareBudget HardwareBudget::measure(const RankContext& rank, const Config& resolved) {
  comm::World& world = rank.world;
  const offload::Backend& backend = rank.device.backend();
  const std::int64_t process = resident_bytes();
  // A figure is negated where the least of any rank is wanted.
  std::array<double, 6> worst{-static_cast<double>(resolved.device_memory.value_or(kUnlimited)),
                              -static_cast<double>(resolved.host_memory.value_or(kUnlimited)) / world.local_size(),
                              static_cast<double>(process),
                              -static_cast<double>(backend.architecture.compute_capability),
                              static_cast<double>(backend.architecture.multiprocessors),
                              backend.why_fragmenting.empty() ? 0.0 : 1.0};
  rank.sequencer.together("planning", [&] { world.all_reduce(worst, comm::Combine::Max); });
  return {.ranks = world.size(),
          .local_ranks = world.local_size(),
          .device = resolved.device,
          // A profile has no bearing on memory. Its rates decide among plans that fit.
          .card = resolved.card.empty()
                      ? sim::nearest_profile(backend.architecture.compute_capability, backend.budget.value_or(0)).name
                      : resolved.card,
          .device_bytes = static_cast<std::int64_t>(-worst[0]),
          .host_bytes = std::llround(-worst[1] * world.local_size()),
          .process_bytes = static_cast<std::int64_t>(worst[2]),
          .architecture = {static_cast<int>(-worst[3]), static_cast<int>(worst[4])},
          .fragments = worst[5] > 0};
}

bool HardwareBudget::has_cuda() const {
  return device == DeviceKind::Cuda || (device == DeviceKind::Sim && device_bytes > offload::kLargestToyGpu);
}

std::int64_t HardwareBudget::usable_device_bytes() const {
  if (on_cpu()) {
    return device_bytes;
  }
  // A real GPU's `device_bytes` is its budget already.
  const std::int64_t budget = has_cuda() && device == DeviceKind::Sim
                                  ? offload::budget_within(device_bytes - offload::kContextBytes)
                                  : device_bytes;
  if (is_script) {
    return budget;
  }
  const std::int64_t usable = budget / kSlackDivisor * (kSlackDivisor - 1);
  return has_cuda() ? std::clamp<std::int64_t>(budget - kLeastSlack, 0, usable) : usable;
}

std::int64_t HardwareBudget::device_bytes_for(std::int64_t usable) const {
  HardwareBudget other = *this;
  other.device_bytes = kGiB;
  // Less is usable just above 1 GiB than at it, so the search keeps to one side.
  const bool stays_small = !has_cuda() && other.usable_device_bytes() >= usable;
  const std::int64_t floor = stays_small || device != DeviceKind::Sim ? 0 : kGiB;
  std::int64_t enough = stays_small ? kGiB : kUnlimited;
  for (std::int64_t step = enough / 2; step > 0; step /= 2) {
    other.device_bytes = enough - step;
    enough -= other.device_bytes > floor && other.usable_device_bytes() >= usable ? step : 0;
  }
  return enough;
}

std::int64_t HardwareBudget::usable_host_bytes() const {
  return host_bytes - (has_cuda() ? local_ranks * kGiB : 0);
}

std::int64_t HardwareBudget::host_overhead() const {
  return (process_bytes + kWorkingMemory) * local_ranks;
}

} // namespace dt::runtime
