#include "runtime/plan/allotter.h"

#include <algorithm>
#include <stdexcept>

namespace dt::runtime {
namespace {

/// Rehearsals in which caches and allowances are corrected by what the last one showed.
constexpr int kCorrections = 4;

} // namespace

std::vector<Record> Allotter::rehearse_all(const std::vector<Trial>& trials) const {
  std::vector<Record> records = stage_(trials);
  for (const Record& record : records) {
    if (!record.failure.empty() && !record.out_of_memory) {
      throw std::runtime_error(record.failure);
    }
  }
  return records;
}

Record Allotter::rehearse_one(const Setup& setup, Script script) const {
  return rehearse_all({{setup, script}}).front();
}

std::int64_t Allotter::device_excess(const PhaseRecord& phase) const {
  return needs_of(hardware_, phase).device - hardware_.usable_device_bytes();
}

std::optional<Verdict> Allotter::settle(Setup setup, Record record, bool steady) const {
  bool changed = give_caches(setup, record) || !steady;
  changed = give_host_memory(setup.config, record) || changed;
  return confirm(std::move(setup), std::move(record), changed);
}

std::optional<Verdict> Allotter::confirm(Setup setup, Record record, bool changed) const {
  for (int round = 0; changed && round < kCorrections; ++round) {
    setup.config.device_memory = setup.config.host_memory = kBoundless;
    record = rehearse_one(setup, {.steps = Script::Steps::Steady});
    changed = take_back(setup, record);
  }
  const Needs needs = needs_of(hardware_, record);
  if (changed || needs.device > hardware_.usable_device_bytes() || needs.host > hardware_.usable_host_bytes() ||
      needs.disk > question_.free_disk) {
    return std::nullopt;
  }
  return Verdict{true, std::move(setup), std::move(record)};
}

bool Allotter::give_caches(Setup& setup, const Record& record) const {
  for (const PhaseRecord& phase : record.phases) {
    // A phase has no use for more than it brings to the device, though gathers bring more than they upload.
    const std::int64_t useful = phase.name == kTrainingPhase ? kBoundless : 2 * phase.uploaded * hardware_.ranks;
    const std::int64_t wanted = asked_.weight_cache.value_or(hardware_.on_cpu() ? 0 : kBoundless);
    const std::int64_t cache = std::min({-device_excess(phase), useful, wanted});
    if (cache > 0 && total(phase.on_device, {Purpose::PagedWeights}) > 0) {
      setup.caches[phase.name] = cache;
    }
  }
  return !setup.caches.empty();
}

bool Allotter::give_host_memory(Config& config, const Record& record) const {
  std::int64_t spare = kBoundless;
  std::int64_t frozen = 0;
  for (const PhaseRecord& phase : record.phases) {
    const std::int64_t held =
        asked_.frozen_host_memory ? 0 : total(phase.on_host, {Purpose::FrozenWeights}) * hardware_.local_ranks;
    spare = std::min(spare, hardware_.usable_host_bytes() - needs_of(hardware_, phase).host + held);
    frozen = std::max(frozen, held);
  }
  spare = std::max<std::int64_t>(spare, 0);
  const Config before = config;
  // Asked for by name, the disk takes all of the state.
  if (!asked_.optimizer_host_memory && asked_.offload_optimizer_device != Offload::Nvme) {
    config.optimizer_host_memory =
        std::min(spare, total(record.on_disk, {Purpose::OptimizerState}) * hardware_.local_ranks);
    spare -= *config.optimizer_host_memory;
  }
  if (frozen > spare &&
      needs_of(hardware_, record).host + *config.optimizer_host_memory > hardware_.usable_host_bytes()) {
    config.frozen_host_memory = spare;
  }
  return config != before;
}

bool Allotter::take_back(Setup& setup, const Record& record) const {
  bool changed = false;
  const auto lower = [&](std::int64_t& bytes, std::int64_t held, std::int64_t& excess) {
    if (excess > 0 && std::min(bytes, held) > 0) {
      bytes = std::max<std::int64_t>(std::min(bytes, held) - excess, 0);
      excess -= held - bytes;
      changed = true;
    }
  };
  std::int64_t frozen = 0;
  for (const PhaseRecord& phase : record.phases) {
    std::int64_t excess = device_excess(phase);
    lower(setup.caches[phase.name], total(phase.on_device, {Purpose::CachedWeights}), excess);
    frozen = std::max(frozen, total(phase.on_host, {Purpose::FrozenWeights}) * hardware_.local_ranks);
  }
  std::int64_t excess = needs_of(hardware_, record).host - hardware_.usable_host_bytes();
  if (!asked_.frozen_host_memory) {
    lower(*setup.config.frozen_host_memory, frozen, excess);
  }
  if (!asked_.optimizer_host_memory) {
    lower(*setup.config.optimizer_host_memory, *setup.config.optimizer_host_memory, excess);
  }
  return changed;
}

} // namespace dt::runtime
