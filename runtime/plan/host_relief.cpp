#include "runtime/plan/host_relief.h"

#include <algorithm>
#include <cmath>

#include "runtime/plan/estimate.h"
#include "simulator/profile.h"

namespace dt::runtime {
namespace {

/// Either remedy pins more memory and takes more rehearsals, so it must gain this part of a step.
constexpr double kWorthRelieving = 0.02;
/// A step's arithmetic is about this many times that of its forward.
constexpr double kForwardsInAStep = 4;
/// Widening and scaling a gradient, and copying the weights out, move at most this many bytes for each element.
constexpr double kStreamingBytes = 18;

/// The share with which the host and the device end their parts of the update together.
double balanced_share(const Question& question, const Verdict& verdict, double host_seconds) {
  const HardwareBudget& hardware = question.hardware;
  const sim::Profile& card = sim::profile_named(hardware.card);
  const Record& record = verdict.record;
  const PhaseRecord& step = *record.phase(kTrainingPhase);
  const auto held = [&](Purpose purpose) { return static_cast<double>(total(step.on_host, {purpose})); };
  const auto trained = static_cast<double>(record.trained_bytes);
  const double all = trained + static_cast<double>(record.frozen_bytes);
  const double slice = verdict.setup.config.zero_stage > 0 ? 1.0 / hardware.ranks : 1;
  // One rank updates the weights that it has on the device where they are.
  const auto on_device = static_cast<double>(total(step.on_device, {Purpose::CachedWeights, Purpose::TrainedWeights}));
  const double missed = hardware.ranks > 1 ? 1 : std::max(1 - (on_device / trained), 0.0);
  const double state = held(Purpose::OptimizerState);
  const double kernels = device_update_seconds(hardware, record) +
                         (static_cast<double>(record.trained_elements) * kStreamingBytes / card.memory_bytes);
  const double device_seconds =
      std::max({(state + held(Purpose::Gradients) + (missed * trained * slice)) / card.upload_bytes,
                (state + (trained * slice)) / card.download_bytes, kernels * slice});
  const double hidden = question.asked.update_in_backward ? 0 : record.load.compute * trained / all / kForwardsInAStep;
  return std::round(100 * std::max(host_seconds - hidden, 0.0) / (host_seconds + device_seconds)) / 100;
}

} // namespace

Verdict relieve_host(const Question& question, const Verdict& verdict, const Stage& stage) {
  const HardwareBudget& hardware = question.hardware;
  const Config& found = verdict.setup.config;
  if (!verdict.fits || hardware.on_cpu() || found.offload_optimizer_device != Offload::Cpu) {
    return verdict;
  }
  const Record& record = verdict.record;
  const int sharers = found.zero_stage > 0 ? hardware.ranks : 1;
  const double host_seconds = host_update_seconds(hardware, record) / sharers;
  const double step_seconds = record.phase(kTrainingPhase)->seconds;
  const double worth = kWorthRelieving * step_seconds;

  Question again = question;
  Config& asked = again.asked;
  if (!asked.device_update_share && record.update_passes == 0 && found.offload_param_device != Offload::Nvme) {
    if (const double share = balanced_share(question, verdict, host_seconds); share * host_seconds > worth) {
      asked.device_update_share = share;
    }
  }
  // The last micro-batch's sums must end before the update can start, so no queue hides those.
  const double hideable = (found.gradient_accumulation_steps - 1) * host_seconds * kAccumulationCost;
  const std::int64_t queue = record.trained_bytes / sharers * hardware.local_ranks;
  if (!asked.gradient_queue && hideable > worth &&
      needs_of(hardware, record).host + queue <= hardware.usable_host_bytes()) {
    asked.gradient_queue = queue;
  }
  if (asked == question.asked) {
    return verdict;
  }
  asked.zero_stage = found.zero_stage;
  asked.offload_optimizer_device = found.offload_optimizer_device;
  asked.offload_param_device = found.offload_param_device;
  again.request.micro_batch = verdict.setup.choices.micro_batch;
  const Verdict other = search(again, stage);
  const bool is_better = other.fits && other.record.phase(kTrainingPhase)->seconds < step_seconds - worth &&
                         std::ranges::all_of(
                             question.request.tradeoffs,
                             [&](const Tradeoff& tradeoff) {
                               return !tradeoff.changes_result || other.setup.choices.tradeoffs.at(tradeoff.name) ==
                                                                      verdict.setup.choices.tradeoffs.at(tradeoff.name);
                             });
  return is_better ? other : verdict;
}

} // namespace dt::runtime
