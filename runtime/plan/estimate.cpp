#include "runtime/plan/estimate.h"

#include <algorithm>
#include <cmath>

#include "simulator/profile.h"

namespace dt::runtime {
namespace {

/// How much of the work that could hide behind the busiest part's does not.
constexpr double kImperfectOverlap = 0.1;
/// Activations on the host take pinned memory and the link, so they must gain more than the estimate can be off by.
constexpr double kOffloadHandicap = 1.03;

double bytes_of(const Holdings& holdings, std::initializer_list<Purpose> purposes) {
  return static_cast<double>(total(holdings, purposes));
}

} // namespace

double device_update_seconds(const HardwareBudget& hardware, const Record& record) {
  return static_cast<double>(record.trained_elements) * record.device_update_bytes /
         sim::profile_named(hardware.card).memory_bytes;
}

double host_update_seconds(const HardwareBudget& hardware, const Record& record) {
  return static_cast<double>(record.trained_elements) * hardware.local_ranks * (1 + record.update_passes) /
         sim::profile_named(hardware.card).host_update_elements;
}

void Estimator::learn(const Candidate& candidate, const Record& record) {
  const PhaseRecord& phase = *record.phase(kTrainingPhase);
  const auto homes = {Purpose::FrozenWeights, Purpose::TrainedWeights, Purpose::OptimizerState, Purpose::Gradients,
                      Purpose::PagedWeights};
  samples_[candidate.activations][candidate.micro_batch] = {
      .device_bytes =
          static_cast<double>(phase.device_peak + phase.fragmentation(hardware_)) - bytes_of(phase.on_device, homes),
      .host_bytes = bytes_of(phase.on_host, {Purpose::Activations}),
      .compute = record.load.compute,
      .launching = record.load.launching,
      .upload = record.load.upload};

  frozen_bytes_ = static_cast<double>(record.frozen_bytes);
  trained_bytes_ = static_cast<double>(record.trained_bytes);
  mastered_bytes_ = static_cast<double>(record.mastered_bytes);
  trained_elements_ = static_cast<double>(record.trained_elements);
  device_update_ = device_update_seconds(hardware_, record);
  host_update_ = host_update_seconds(hardware_, record);
  paging_bytes_ = bytes_of(phase.on_device, {Purpose::PagedWeights});
  keeps_gradients_ = total(phase.on_device, {Purpose::Gradients}) + total(phase.on_host, {Purpose::Gradients}) > 0;
  state_bytes_ = 0;
  for (const Holdings* tier : {&phase.on_device, &phase.on_host, &record.on_disk}) {
    state_bytes_ += bytes_of(*tier, {Purpose::OptimizerState}) * (candidate.stage > 0 ? hardware_.ranks : 1);
  }
}

// A peak is the largest of several sums that grow linearly, so between two samples this errs on the high side.
Estimator::Sample Estimator::interpolate(const Candidate& candidate) const {
  const auto& [small_batch, small] = *samples_.at(candidate.activations).begin();
  const auto& [large_batch, large] = *samples_.at(candidate.activations).rbegin();
  const double part = large_batch == small_batch ? 0
                                                 : static_cast<double>(candidate.micro_batch - small_batch) /
                                                       static_cast<double>(large_batch - small_batch);
  return {.device_bytes = std::lerp(small.device_bytes, large.device_bytes, part),
          .host_bytes = std::lerp(small.host_bytes, large.host_bytes, part),
          .compute = std::lerp(small.compute, large.compute, part),
          .launching = small.launching,
          .upload = small.upload};
}

Estimate Estimator::estimate(const Candidate& candidate) const {
  const sim::Profile& card = sim::profile_named(hardware_.card);
  const Sample sample = interpolate(candidate);
  const bool shared = hardware_.ranks > 1;
  const double slice = candidate.stage > 0 ? 1.0 / hardware_.ranks : 1;
  const bool paged = candidate.weights != Offload::None;
  const bool gathered = shared && candidate.stage == 3;
  const bool host_updates = candidate.optimizer != Offload::None;
  const bool accumulates = candidate.accumulation > 1;
  const bool sums_locally = shared && candidate.stage < 2 && !host_updates && accumulates;

  const double weights = frozen_bytes_ + trained_bytes_;
  // The device rounds the others from their masters.
  const double trained_on_host = host_updates ? trained_bytes_ : (paged ? trained_bytes_ - mastered_bytes_ : 0);
  const double state = state_bytes_ * slice;
  const double gradients = (accumulates ? 4 * trained_elements_ : trained_bytes_) * (keeps_gradients_ ? slice : 0);
  double device = sample.device_bytes + (paged || gathered ? paging_bytes_ : 0);
  device += paged ? 0 : weights / (gathered ? hardware_.ranks : 1);
  device += host_updates ? 0 : state + gradients + (sums_locally ? 4 * trained_elements_ : 0);
  double host = sample.host_bytes + (host_updates ? gradients : 0) + (candidate.optimizer == Offload::Cpu ? state : 0);
  host += candidate.weights != Offload::Nvme ? trained_on_host * slice : 0;
  host = (host * hardware_.local_ranks) + static_cast<double>(hardware_.host_overhead());

  // What is left over keeps optimizer state off the disk, then frozen weights; and on the device, any weights.
  double spare = std::max(static_cast<double>(hardware_.usable_host_bytes()) - host, 0.0);
  const double machine_state = candidate.optimizer == Offload::Nvme ? state * hardware_.local_ranks : 0;
  const double state_on_disk = std::max(machine_state - spare, 0.0);
  spare = std::max(spare - machine_state, 0.0);
  const double weights_on_disk =
      std::max(frozen_bytes_ - spare, 0.0) + (candidate.weights == Offload::Nvme ? trained_bytes_ : 0);
  const double cache = static_cast<double>(hardware_.usable_device_bytes()) - device;
  const double missed = std::clamp(1 - (cache / weights), 0.0, 1.0);

  const double trained_link = trained_bytes_ / card.upload_bytes;
  const double host_update = host_update_ * slice;
  const double upload = paged ? sample.upload * missed : 0;
  const double gathers = gathered || (paged && shared) ? 2 * missed * (paged ? trained_bytes_ : weights) : 0;
  // Between machines the network is the slower way, and gradients cross it in fp32.
  const bool on_network = hardware_.ranks > hardware_.local_ranks;
  const double reduction = on_network ? 4 * trained_elements_ / card.network_bytes : trained_link;
  const auto parts = {
      sample.compute,
      sample.launching,
      upload + (sample.host_bytes / card.upload_bytes),
      host_updates ? trained_link * slice : 0,
      host_updates && accumulates ? host_update * kAccumulationCost : 0,
      (gathers / (on_network ? card.network_bytes : card.upload_bytes)) + (shared && !sums_locally ? reduction : 0),
      upload * card.upload_bytes * (weights_on_disk / weights) / card.disk_bytes};
  double sum = 0;
  for (const double part : parts) {
    sum += part;
  }
  double seconds = static_cast<double>(candidate.accumulation) * std::lerp(std::max(parts), sum, kImperfectOverlap);
  seconds += host_updates ? host_update : device_update_ * slice;
  seconds += (host_updates ? 1 : 2) * trained_on_host * slice / card.upload_bytes;
  seconds += ((2 * state_on_disk) + (candidate.weights == Offload::Nvme ? 2 * trained_bytes_ : 0)) / card.disk_bytes;
  seconds *= candidate.activations == Activations::OnHost ? kOffloadHandicap : 1;
  return {static_cast<std::int64_t>(device), static_cast<std::int64_t>(host), seconds};
}

} // namespace dt::runtime
