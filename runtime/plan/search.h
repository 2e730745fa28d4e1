#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "runtime/plan/hardware_budget.h"
#include "runtime/plan/trial.h"

namespace dt::runtime {

/// What a rehearsed run takes, beside what the HardwareBudget keeps in reserve.
struct Needs {
  /// Each rank takes this much of the device.
  std::int64_t device = 0;
  /// Each machine takes this much host memory.
  std::int64_t host = 0;
  /// Each machine takes this much under `nvme_path`.
  std::int64_t disk = 0;
};

[[nodiscard]] Needs needs_of(const HardwareBudget& hardware, const PhaseRecord& phase);
[[nodiscard]] Needs needs_of(const HardwareBudget& hardware, const Record& record);

struct Verdict {
  bool fits = false;
  /// If nothing fits, this is the setup that comes nearest.
  Setup setup;
  Record record;
};

struct Question {
  HardwareBudget hardware;
  /// This is the configuration as the user gave it.
  Config asked;
  /// The search does not call the request's functions.
  PlanRequest request;
  std::int64_t free_disk = 0;
};

using Stage = std::function<std::vector<Record>(const std::vector<Trial>&)>;

/// The fastest setup that `stage` shows to fit. Throws std::runtime_error if a rehearsal fails for another reason.
[[nodiscard]] Verdict search(const Question& question, const Stage& stage);

/// The setup that needs the least device memory, of those that the question allows.
[[nodiscard]] Setup leanest_setup(const Question& question);

} // namespace dt::runtime
