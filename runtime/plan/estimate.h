#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "runtime/plan/hardware_budget.h"
#include "runtime/plan/trial.h"

namespace dt::runtime {

/// What becomes of activations between forward and backward.
enum class Activations : std::uint8_t { Kept, Recomputed, OnHost };

/// The choices that decide a step's speed.
struct Candidate {
  int stage = 0;
  Offload optimizer = Offload::None;
  Offload weights = Offload::None;
  Activations activations = Activations::Kept;
  std::int64_t micro_batch = 1;
  std::int64_t accumulation = 1;

  [[nodiscard]] bool has_homes_of(const Candidate& other) const {
    return stage == other.stage && optimizer == other.optimizer && weights == other.weights;
  }
  bool operator==(const Candidate&) const = default;
};

struct Estimate {
  /// Each rank needs this much of the device, without a cache.
  std::int64_t device_bytes = 0;
  /// Each machine needs this much host memory, without frozen weights.
  std::int64_t host_bytes = 0;
  double seconds = 0;
};

/// Adding a gradient to its sum takes this part of a whole update's traffic in host memory.
inline constexpr double kAccumulationCost = 10.0 / 26;

/// These times are modelled, for a rank that updates every trained parameter. The ranks of a machine share its host.
[[nodiscard]] double device_update_seconds(const HardwareBudget& hardware, const Record& record);
[[nodiscard]] double host_update_seconds(const HardwareBudget& hardware, const Record& record);

/// Reckons every candidate's training step from a few that were rehearsed. It only says in which order to try them, and
/// which to pass over: what is planned has always been rehearsed itself.
class Estimator {
 public:
  explicit Estimator(HardwareBudget hardware) : hardware_(std::move(hardware)) {}

  /// All that are learnt from have the same homes.
  void learn(const Candidate& candidate, const Record& record);
  /// Whether a candidate with such activations has been learnt from.
  [[nodiscard]] bool knows(Activations activations) const { return samples_.contains(activations); }
  [[nodiscard]] Estimate estimate(const Candidate& candidate) const;

 private:
  /// What depends on the micro-batch, and not on the homes.
  struct Sample {
    double device_bytes = 0;
    double host_bytes = 0;
    double compute = 0;
    double launching = 0;
    /// Uploading the weights would take this long if none were on the device.
    double upload = 0;
  };

  [[nodiscard]] Sample interpolate(const Candidate& candidate) const;

  HardwareBudget hardware_;
  std::map<Activations, std::map<std::int64_t, Sample>> samples_;
  // These figures are for whole models, whichever ranks hold them.
  double frozen_bytes_ = 0;
  double trained_bytes_ = 0;
  double mastered_bytes_ = 0;
  double trained_elements_ = 0;
  double state_bytes_ = 0;
  double paging_bytes_ = 0;
  double device_update_ = 0;
  double host_update_ = 0;
  bool keeps_gradients_ = true;
};

} // namespace dt::runtime
