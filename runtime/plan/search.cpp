#include "runtime/plan/search.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "runtime/plan/allotter.h"
#include "runtime/plan/estimate.h"

namespace dt::runtime {
namespace {

/// An estimate may be this much too high, and the candidate still fit.
constexpr double kEstimateError = 1.03;
/// A run that is known to fit is planned again only to gain at least this part of a step.
constexpr double kWorthSearching = 0.02;

template <typename Value>
std::vector<Value> unless_fixed(const std::optional<Value>& fixed, std::vector<Value> free) {
  return fixed ? std::vector{*fixed} : std::move(free);
}

std::vector<Offload> tiers(Offload asked, const Question& question) {
  if (asked != Offload::Auto) {
    return {asked};
  }
  // On the CPU there is no other memory to stay in, and the host's update is the faster.
  std::vector<Offload> all =
      question.hardware.on_cpu() ? std::vector{Offload::Cpu} : std::vector{Offload::None, Offload::Cpu};
  if (!question.asked.nvme_path.empty()) {
    all.push_back(Offload::Nvme);
  }
  return all;
}

std::vector<Activations> treatments(const Question& question) {
  const Offload place = question.asked.offload_activation_device;
  const std::optional<bool> recompute = question.request.recompute;
  if (recompute == false) {
    return {Activations::Kept};
  }
  if (place == Offload::Cpu) {
    return {Activations::OnHost};
  }
  std::vector<Activations> all{Activations::Recomputed};
  if (!recompute) {
    all.insert(all.begin(), Activations::Kept);
  }
  if (place == Offload::Auto && !question.hardware.on_cpu()) {
    all.push_back(Activations::OnHost);
  }
  return all;
}

/// Lists the candidates roughly from the fastest to the leanest.
std::vector<Candidate> list_candidates(const Question& question) {
  const auto& [hardware, asked, request, free_disk] = question;
  const std::int64_t batch = request.batch_size * asked.gradient_accumulation_steps;
  std::vector<std::int64_t> sizes;
  for (std::int64_t size = hardware.on_cpu() ? request.batch_size : batch; size > 0;
       --size) { // A CPU gains nothing by more.
    if (batch % size == 0) {
      sizes.push_back(size);
    }
  }
  // Stage 0 moves as much as stage 1, and needs more memory. On one rank they are all the same.
  const std::vector<int> stages = hardware.ranks > 1 && !hardware.on_cpu() ? std::vector{1, 2, 3} : std::vector{3};

  std::vector<Candidate> all;
  for (const Offload weights : tiers(asked.offload_param_device, question)) {
    for (const Offload optimizer : tiers(asked.offload_optimizer_device, question)) {
      if (weights == Offload::Nvme && optimizer == Offload::None) {
        continue; // Weights on disk are updated on the host.
      }
      for (const int stage : unless_fixed(asked.zero_stage, stages)) {
        for (const Activations activations : treatments(question)) {
          for (const std::int64_t size : unless_fixed(request.micro_batch, sizes)) {
            all.push_back({stage, optimizer, weights, activations, size, batch / size});
          }
        }
      }
    }
  }
  return all;
}

/// The disk saves no device memory, so it is left out where the user has not asked for it.
Candidate leanest_of(const std::vector<Candidate>& candidates, const Config& asked) {
  return *std::find_if(candidates.rbegin(), candidates.rend(), [&](const Candidate& candidate) {
    return (candidate.weights == Offload::Nvme) == (asked.offload_param_device == Offload::Nvme) &&
           (candidate.optimizer == Offload::Nvme) == (asked.offload_optimizer_device == Offload::Nvme);
  });
}

class Search {
 public:
  Search(const Question& question, const Stage& stage)
      : question_(question),
        hardware_(question.hardware),
        asked_(question.asked),
        allotter_(question, stage),
        candidates_(list_candidates(question)),
        estimator_(hardware_) {
    for (const Tradeoff& tradeoff : question.request.tradeoffs) {
      first_values_[tradeoff.name] = tradeoff.values.front();
    }
  }

  Verdict run() {
    const std::optional<Verdict> best = try_the_best();
    if (best && !host_may_be_faster(*best)) {
      return *best;
    }
    const Verdict other = search_all();
    return best && (!other.fits || step_seconds(*best) <= step_seconds(other)) ? *best : other;
  }

  Verdict search_all() {
    const Candidate leanest = leanest_of(candidates_, asked_);
    Verdict least = find_least(leanest);
    if (!tight_phases(least.record).empty()) {
      return least;
    }
    probe(leanest, least.record);
    for (const Candidate& candidate : promising()) {
      if (std::ranges::none_of(failures_, [&](const Failure& failure) { return failure.rules_out(candidate); })) {
        if (const auto verdict = attempt(candidate)) {
          return *verdict;
        }
      }
    }
    return least_for_the_host(least);
  }

  /// With all of the program's tradeoffs at the values that need least, bar those that change the result.
  [[nodiscard]] Setup lean_setup(const Candidate& candidate) const {
    Setup setup = setup_of(candidate);
    for (const Tradeoff& tradeoff : question_.request.tradeoffs) {
      if (!tradeoff.changes_result) {
        setup.choices.tradeoffs[tradeoff.name] = tradeoff.values.back();
      }
    }
    setup.config.frozen_host_memory = asked_.frozen_host_memory.value_or(0);
    return setup;
  }

 private:
  /// A candidate that was rehearsed and did not fit.
  struct Failure {
    enum class Cause : std::uint8_t { Step, OtherPhase, Host };
    Candidate candidate;
    Cause cause;

    [[nodiscard]] bool rules_out(const Candidate& other) const {
      if (!other.has_homes_of(candidate)) {
        return false;
      }
      const bool as_much_gradient = other.accumulation > 1 || candidate.accumulation == 1;
      switch (cause) {
        case Cause::Step:
          return as_much_gradient && other.activations <= candidate.activations &&
                 other.micro_batch >= candidate.micro_batch;
        case Cause::OtherPhase:
          return as_much_gradient;
        default:
          return as_much_gradient && other.activations == candidate.activations &&
                 other.micro_batch >= candidate.micro_batch;
      }
    }
  };

  /// It has no cache and no limit, and keeps in host memory whatever may be kept there, but for state on disk.
  [[nodiscard]] Setup setup_of(const Candidate& candidate) const {
    Config config = asked_;
    config.zero_stage = candidate.stage;
    config.offload_optimizer_device = candidate.optimizer;
    config.offload_param_device = candidate.weights;
    config.offload_activation_device = candidate.activations == Activations::OnHost ? Offload::Cpu : Offload::None;
    config.gradient_accumulation_steps = static_cast<int>(candidate.accumulation);
    config.device_memory = config.host_memory = kBoundless;
    config.frozen_host_memory = asked_.frozen_host_memory.value_or(candidate.weights == Offload::Nvme ? 0 : kBoundless);
    config.optimizer_host_memory = asked_.optimizer_host_memory.value_or(0);
    config.trace.clear();
    return {config, {candidate.micro_batch, candidate.activations != Activations::Kept, first_values_}};
  }

  /// Returns the phases that only less device memory can help. On the CPU that is host memory too.
  [[nodiscard]] std::set<std::string> tight_phases(const Record& record) const {
    std::set<std::string> names;
    for (const PhaseRecord& phase : record.phases) {
      const std::int64_t homes =
          total(phase.on_host, {Purpose::FrozenWeights, Purpose::OptimizerState}) * hardware_.local_ranks;
      if (allotter_.device_excess(phase) > 0 ||
          (hardware_.on_cpu() && needs_of(hardware_, phase).host - homes > hardware_.usable_host_bytes())) {
        names.insert(phase.name);
      }
    }
    return names;
  }

  /// Moves one tradeoff of each phase to its next value. False if a phase has none left.
  [[nodiscard]] bool relieve(const std::set<std::string>& phases, bool changing_result, Bytes& values) const {
    const Bytes before = values;
    const auto& tradeoffs = question_.request.tradeoffs;
    return std::ranges::all_of(phases, [&](const std::string& phase) {
      const auto helps = std::ranges::find_if(tradeoffs, [&](const Tradeoff& tradeoff) {
        return tradeoff.changes_result == changing_result && std::ranges::count(tradeoff.phases, phase) > 0 &&
               before.at(tradeoff.name) != tradeoff.values.back();
      });
      if (helps != tradeoffs.end()) {
        values[helps->name] = *(std::ranges::find(helps->values, before.at(helps->name)) + 1);
      }
      return helps != tradeoffs.end();
    });
  }

  /// One rehearsal settles a run that fits with room to spare. One that does not fit soon stops.
  std::optional<Verdict> try_the_best() {
    Setup setup = setup_of(candidates_.front());
    setup.config.device_memory =
        hardware_.on_cpu() ? kBoundless : std::max<std::int64_t>(hardware_.usable_device_bytes(), 1);
    setup.config.host_memory = std::max<std::int64_t>(hardware_.usable_host_bytes(), 1);
    const Record record = allotter_.rehearse_one(setup, {.steps = Script::Steps::Steady});
    if (record.out_of_memory || !tight_phases(record).empty()) {
      return std::nullopt;
    }
    return allotter_.settle(setup, record, /*steady=*/true);
  }

  /// Keeping everything on the device is fastest unless its update is, as with 8-bit state on a small GPU.
  [[nodiscard]] bool host_may_be_faster(const Verdict& best) const {
    const double saved = device_update_seconds(hardware_, best.record) - host_update_seconds(hardware_, best.record);
    return !hardware_.on_cpu() && asked_.offload_optimizer_device == Offload::Auto &&
           saved / hardware_.ranks > kWorthSearching * step_seconds(best);
  }

  [[nodiscard]] static double step_seconds(const Verdict& verdict) {
    return verdict.record.phase(kTrainingPhase)->seconds;
  }

  /// Takes up the tradeoffs that change the result, as far as the leanest candidate needs them.
  Verdict find_least(const Candidate& leanest) {
    Verdict least{.setup = lean_setup(leanest)};
    least.record = allotter_.rehearse_one(least.setup, {});
    while (true) {
      bool changed = false;
      for (const std::string& phase : tight_phases(least.record)) {
        Bytes values = least.setup.choices.tradeoffs;
        if (relieve({phase}, /*changing_result=*/true, values)) {
          changed = true;
          for (const Tradeoff& tradeoff : question_.request.tradeoffs) {
            if (values.at(tradeoff.name) != least.setup.choices.tradeoffs.at(tradeoff.name)) {
              first_values_[tradeoff.name] = values.at(tradeoff.name);
            }
          }
        }
      }
      if (!changed) {
        return least;
      }
      least.setup = lean_setup(leanest);
      least.record = allotter_.rehearse_one(least.setup, {});
    }
  }

  /// Rehearses one step with each treatment of activations, at the smallest and the largest micro-batch.
  void probe(const Candidate& leanest, const Record& record) {
    estimator_.learn(leanest, record);
    std::vector<Candidate> probes;
    std::vector<Trial> trials;
    for (const Candidate& candidate : candidates_) {
      if (candidate.has_homes_of(leanest) && candidate != leanest &&
          (candidate.micro_batch == leanest.micro_batch || candidate.micro_batch == candidates_.front().micro_batch)) {
        probes.push_back(candidate);
        trials.push_back({setup_of(candidate), {.finish = false}});
      }
    }
    const std::vector<Record> records = allotter_.rehearse_all(trials);
    for (std::size_t index = 0; index < probes.size(); ++index) {
      estimator_.learn(probes[index], records[index]);
    }
  }

  [[nodiscard]] bool may_fit_device(const Estimate& estimate) const {
    return hardware_.on_cpu() || static_cast<double>(estimate.device_bytes) <=
                                     static_cast<double>(hardware_.usable_device_bytes()) * kEstimateError;
  }

  [[nodiscard]] std::int64_t host_bytes(const Estimate& estimate) const {
    return estimate.host_bytes + (hardware_.on_cpu() ? estimate.device_bytes * hardware_.local_ranks : 0);
  }

  /// Returns the candidates that may fit, the fastest first.
  [[nodiscard]] std::vector<Candidate> promising() const {
    std::vector<Candidate> kept;
    for (const Candidate& candidate : candidates_) {
      const Estimate estimate = estimator_.estimate(candidate);
      if (may_fit_device(estimate) && static_cast<double>(host_bytes(estimate)) <=
                                          static_cast<double>(hardware_.usable_host_bytes()) * kEstimateError) {
        kept.push_back(candidate);
      }
    }
    if (!hardware_.on_cpu()) { // A GPU's rates say nothing of a CPU.
      std::ranges::stable_sort(kept, {}, [&](const Candidate& one) { return estimator_.estimate(one).seconds; });
    }
    return kept;
  }

  std::optional<Verdict> attempt(const Candidate& candidate) {
    Setup setup = setup_of(candidate);
    Record record = allotter_.rehearse_one(setup, {});
    const PhaseRecord step = *record.phase(kTrainingPhase);
    for (auto tight = tight_phases(record); !tight.empty(); tight = tight_phases(record)) {
      if (!relieve(tight, /*changing_result=*/false, setup.choices.tradeoffs)) {
        failures_.push_back(
            {candidate, tight.contains(kTrainingPhase) ? Failure::Cause::Step : Failure::Cause::OtherPhase});
        return std::nullopt;
      }
      const bool step_changes = tight.contains(kTrainingPhase);
      record = allotter_.rehearse_one(setup, {.steps = step_changes ? Script::Steps::One : Script::Steps::None});
      if (!step_changes) {
        record.phases.push_back(step);
      }
    }
    auto verdict = allotter_.settle(setup, record, /*steady=*/false);
    if (!verdict) {
      failures_.push_back({candidate, Failure::Cause::Host});
    }
    return verdict;
  }

  /// The device is large enough, so it is the host or the disk that is not.
  [[nodiscard]] Verdict least_for_the_host(const Verdict& leanest) const {
    std::vector<Candidate> order = candidates_;
    std::ranges::stable_sort(order, {}, [&](const Candidate& one) { return host_bytes(estimator_.estimate(one)); });
    for (const Candidate& candidate : order) {
      const auto rules_out = [&](const Failure& failure) {
        return failure.cause != Failure::Cause::Host && failure.rules_out(candidate);
      };
      if (may_fit_device(estimator_.estimate(candidate)) && std::ranges::none_of(failures_, rules_out)) {
        Verdict verdict{.setup = lean_setup(candidate)};
        verdict.record = allotter_.rehearse_one(verdict.setup, {});
        if (needs_of(hardware_, verdict.record).device <= hardware_.usable_device_bytes()) {
          return verdict;
        }
      }
    }
    return leanest;
  }

  const Question& question_;
  const HardwareBudget& hardware_;
  const Config& asked_;
  Allotter allotter_;
  std::vector<Candidate> candidates_;
  Estimator estimator_;
  /// Where each tradeoff starts.
  Bytes first_values_;
  std::vector<Failure> failures_;
};

} // namespace

Needs needs_of(const HardwareBudget& hardware, const PhaseRecord& phase) {
  const std::int64_t host = total(phase.on_host) + (hardware.on_cpu() ? phase.device_peak : 0);
  // On the CPU the device's budget limits only what the engine itself holds.
  return {.device = hardware.on_cpu() ? total(phase.on_device) : phase.device_peak + phase.fragmentation(hardware),
          .host = (host * hardware.local_ranks) + hardware.host_overhead()};
}

Needs needs_of(const HardwareBudget& hardware, const Record& record) {
  Needs most{.disk = (total(record.on_disk) - total(record.on_disk, {Purpose::FrozenWeights})) * hardware.local_ranks};
  for (const PhaseRecord& phase : record.phases) {
    const Needs needs = needs_of(hardware, phase);
    most.device = std::max(most.device, needs.device);
    most.host = std::max(most.host, needs.host);
  }
  return most;
}

Verdict search(const Question& question, const Stage& stage) {
  return Search(question, stage).run();
}

Setup leanest_setup(const Question& question) {
  const Stage none;
  Setup setup = Search(question, none).lean_setup(leanest_of(list_candidates(question), question.asked));
  setup.config.frozen_host_memory = question.asked.frozen_host_memory;
  return setup;
}

} // namespace dt::runtime
