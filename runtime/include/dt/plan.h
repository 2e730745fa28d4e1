#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "dt/engine.h"

namespace dt {

/// The phase in which optimizer steps are taken. A program names its other phases itself.
inline constexpr const char* kTrainingPhase = "training";

/// A setting of the program's own that trades time for device memory.
struct Tradeoff {
  std::string name;
  /// The values go from the fastest to the one that needs least memory.
  std::vector<std::int64_t> values;
  /// The tradeoff lowers the memory of these phases.
  std::vector<std::string> phases;
  /// A tradeoff that changes the result leaves its first value only if nothing else fits.
  bool changes_result = false;
};

/// What a plan asks of the program.
struct Choices {
  /// Samples for each rank and call of Engine::backward.
  std::int64_t micro_batch = 1;
  /// Whether models are to use dt::recompute.
  bool recompute = false;
  /// A value for each Tradeoff, by its name.
  std::map<std::string, std::int64_t> tradeoffs;
};

struct PlanRequest {
  /// Samples for each rank and micro-batch, as the user gave it. A plan keeps its product with
  /// `gradient_accumulation_steps`.
  std::int64_t batch_size = 1;
  /// What the program or its user has fixed.
  std::optional<std::int64_t> micro_batch;
  std::optional<bool> recompute;
  std::vector<Tradeoff> tradeoffs;
  /// Plan::json of a run that this one continues. Its choices that bear on rounding are kept, if they fit.
  std::string earlier_plan;

  // The run in short. These are called in the rehearsal alone, and call enter_phase() as the real run will.

  /// Does all that comes before step 1.
  std::function<Optimizer(const Choices&)> start;
  /// The loss of the micro-batch that needs most memory.
  std::function<at::Tensor(const Choices&)> loss;
  /// All else that the run does, such as validating. May be empty. Saving is rehearsed by dt, as the phase "saving".
  std::function<void(const Choices&)> finish;
  /// Work that is done once for several steps, before their losses. May be empty. Returns how many steps it serves.
  std::function<std::int64_t(const Choices&)> look_ahead = {};
};

struct Plan {
  /// The verdict is empty if the run could not be rehearsed. It is then set up to need the least device memory.
  std::optional<bool> fits;
  Choices choices;
  /// The trained parameters have this many elements, which gives the size of results and checkpoints.
  std::int64_t trained_elements = 0;
  /// The summary shows a person what lives where and each phase's peak, or what it would take to fit.
  std::string summary;
  /// The JSON is for a program; docs/files.md has the fields.
  std::string json;
};

/// Collective, before the engine has a model. Finds the fastest way to run that fits the device, the host and the
/// disk, and configures the engine for it. What the engine's Config fixed is kept, but for
/// `gradient_accumulation_steps`, which changes with the micro-batch. A reference from Engine::config() does not
/// outlast the call.
///
/// Rank 0 starts this program again, with the same arguments, as a process in which dt::rehearsing() is true. That
/// process must come to this same call, from which it never returns.
[[nodiscard]] Plan plan(Engine& engine, const PlanRequest& request);

/// Says which phase the work that follows belongs to. The device then keeps as many weights as the plan has room for
/// there. One rank may call it alone. In a rehearsal, that work stands for `times` as much of the real run's.
void enter_phase(Engine& engine, const std::string& name, double times = 1);

/// After c10::OutOfMemoryError: gives up, for good, some of the device memory that keeps weights in this phase, and at
/// last what dt::recompute keeps beyond its inputs. Returns false if there was none.
[[nodiscard]] bool make_room(Engine& engine);

} // namespace dt
