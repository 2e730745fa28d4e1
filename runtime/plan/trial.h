#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "dt/plan.h"
#include "runtime/plan/hardware_budget.h"

namespace dt::runtime {

using offload::Holdings;
using Bytes = std::map<std::string, std::int64_t>;

/// One way to run.
struct Setup {
  /// This configuration leaves no choice to dt.
  Config config;
  Choices choices;
  /// Device memory that keeps weights, by phase.
  Bytes caches;
  /// See ProductAllowance::set.
  double kept_products = 0;
};

/// How much of a run is rehearsed. Whatever comes before step 1 always is.
struct Script {
  enum class Steps : std::uint8_t {
    None,
    /// One micro-batch and the update, which shows the memory.
    One,
    /// Enough to show the time and the traffic of a steady step.
    Steady,
    /// Whole steps, which are written to the setup's `trace`.
    Traced
  };
  Steps steps = Steps::One;
  bool finish = true;
};

struct Trial {
  Setup setup;
  Script script;
};

/// All figures are for one rank.
struct PhaseRecord {
  std::string name;
  std::int64_t device_peak = 0;
  std::int64_t largest_tensor = 0;
  /// What the engine held, when it held most.
  Holdings on_device;
  Holdings on_host;
  /// The rehearsal uploaded this many bytes.
  std::int64_t uploaded = 0;
  /// These two are for all of the real run's phase, or for one step if the phase is training.
  double disk_bytes = 0;
  double seconds = 0;

  /// This is fragmentation(), where it has been seen and need not be estimated.
  std::optional<std::int64_t> gaps;

  /// What LibTorch's CUDA allocator reserves beyond the peak, in gaps between tensors.
  [[nodiscard]] std::int64_t fragmentation(const HardwareBudget& hardware) const;
};

/// Modelled seconds for which each part is at work.
struct Load {
  double compute = 0;
  /// The host takes this long to launch kernels.
  double launching = 0;
  double upload = 0;
  double download = 0;
  double collective = 0;
};

/// What a trial showed.
struct Record {
  /// Why it stopped, if it did.
  std::string failure;
  bool out_of_memory = false;

  std::vector<PhaseRecord> phases;
  Holdings on_disk;
  /// This is the load of the last micro-batch.
  Load load;
  /// These are that micro-batch's ProductAllowance::Totals.
  std::int64_t recomputed_input_bytes = 0;
  std::int64_t product_bytes = 0;
  /// These figures are for whole models, whichever ranks hold them.
  std::int64_t frozen_bytes = 0;
  std::int64_t trained_bytes = 0;
  /// This many bytes of the trained weights have fp32 masters.
  std::int64_t mastered_bytes = 0;
  std::int64_t trained_elements = 0;
  /// See UpdateRule::device_bytes_moved.
  double device_update_bytes = 0;
  /// The rule makes this many passes before its step.
  int update_passes = 0;

  /// Returns null for a phase that was not rehearsed.
  [[nodiscard]] const PhaseRecord* phase(const std::string& name) const;
};

/// Rehearses each trial in a copy of this process, several at once. The engine must have no EngineImpl, and the process
/// no other thread.
[[nodiscard]] std::vector<Record> rehearse(Engine& engine, const PlanRequest& request,
                                           const std::vector<Trial>& trials);

} // namespace dt::runtime
