#include "runtime/plan/product_search.h"

#include <algorithm>
#include <cmath>

#include "runtime/plan/allotter.h"
#include "simulator/profile.h"

namespace dt::runtime {
namespace {

/// Kept products take memory, so they must gain this part of a step.
constexpr double kWorthKeeping = 0.02;
/// They may take this part of the time in which the link is idle. Forward has little of that time, and each product
/// that is not computed shortens it.
constexpr double kIdleLinkShare = 0.7;
/// They must leave during forward, and a micro-batch takes at most this many times as long as that.
constexpr double kForwardsInAMicroBatch = 4;
/// They may take this part of the memory that seems to be free, since blocks differ and the allocator leaves gaps.
constexpr double kFreeMemoryShare = 0.95;
/// Hardly a product is smaller than this part of its call's inputs.
constexpr double kLeastMultiple = 0.5;

struct Room {
  Offload place = Offload::None;
  double bytes = 0;
};

/// A byte that is kept on the host comes back in one upload. One that takes the place of a cached weight costs two.
Room most_room(const Question& question, const Verdict& verdict, double unused_on_device) {
  const HardwareBudget& hardware = question.hardware;
  const Record& record = verdict.record;
  const auto all = static_cast<double>(record.product_bytes);
  const auto cache = static_cast<double>(total(record.phase(kTrainingPhase)->on_device, {Purpose::CachedWeights}));
  const double rate = sim::profile_named(hardware.card).upload_bytes;
  const double capacity = record.load.compute * rate;
  // A cache does not slow the weights down: they come at the same pace, and stop earlier.
  const auto weights = static_cast<double>(record.frozen_bytes + record.trained_bytes - record.mastered_bytes);
  const double streaming = (record.load.upload * rate) + (cache < weights ? 2 * cache : 0);
  const double link = std::clamp((capacity - streaming) * kIdleLinkShare, 0.0, capacity / kForwardsInAMicroBatch);
  const bool inputs_on_device = verdict.setup.config.offload_activation_device == Offload::None;
  const std::int64_t of_rank = (hardware.usable_host_bytes() - needs_of(hardware, record).host) / hardware.local_ranks;
  const auto host = static_cast<double>(of_rank - (inputs_on_device ? record.recomputed_input_bytes : 0));
  const double on_device =
      inputs_on_device ? std::min((unused_on_device + std::min(cache, link / 2)) * kFreeMemoryShare, all) : 0;
  const double on_host =
      question.asked.offload_activation_device == Offload::None ? 0 : std::min({link, host * kFreeMemoryShare, all});
  return on_host > on_device ? Room{Offload::Cpu, on_host} : Room{Offload::None, on_device};
}

} // namespace

Verdict keep_products(const Question& question, const Verdict& verdict, const Stage& stage) {
  const Record& record = verdict.record;
  if (!verdict.fits || question.hardware.on_cpu() || record.product_bytes == 0 || record.recomputed_input_bytes == 0) {
    return verdict;
  }
  const Allotter allotter(question, stage);
  const PhaseRecord& step = *record.phase(kTrainingPhase);
  const auto unused = static_cast<double>(-allotter.device_excess(step));
  const Room room = most_room(question, verdict, unused);
  const double spare = unused + static_cast<double>(total(step.on_device, {Purpose::CachedWeights}));

  Setup setup = verdict.setup;
  setup.config.offload_activation_device = room.place;
  setup.config.device_memory = setup.config.host_memory = kBoundless;
  setup.caches.erase(kTrainingPhase);
  double multiple = room.bytes / static_cast<double>(record.recomputed_input_bytes);
  for (int attempt = 0; attempt < 2 && multiple >= kLeastMultiple; ++attempt) {
    setup.kept_products = std::floor(10 * multiple) / 10;
    Record bare = allotter.rehearse_one(setup, {.finish = false});
    bare.phases = {*bare.phase(kTrainingPhase)};
    const auto excess = static_cast<double>(allotter.device_excess(bare.phases.front()));
    if (excess <= 0) {
      allotter.give_caches(setup, bare);
      const auto kept = allotter.confirm(setup, bare, /*changed=*/true);
      const bool is_faster = kept && kept->record.phase(kTrainingPhase)->seconds < (1 - kWorthKeeping) * step.seconds;
      return is_faster ? *kept : verdict;
    }
    multiple *= kFreeMemoryShare * spare / (spare + excess); // Products that wait on the host need room on their way.
  }
  return verdict;
}

} // namespace dt::runtime
