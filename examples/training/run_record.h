#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace dt::examples {

class Flags;

/// This is one input of a run, known by its content.
struct Trait {
  /// Its value, in one form or several. It is unchanged if any form is.
  std::vector<std::string> forms;
  /// The trained weights mean something else beside another value.
  bool binding = false;
};

/// The keys are what messages call the traits. The value of a flag is shown, and any other is a digest.
using Traits = std::map<std::string, Trait>;

/// Gives a line for each trait that differs from the saved run's. Throws InputError for one that is binding.
[[nodiscard]] std::vector<std::string> other_traits(const Traits& traits, const Traits& saved);

/// Holds the values of flags as text, by the flags' names. A flag that is unset or off has no entry.
using FlagValues = std::map<std::string, std::string>;

/// Gives every flag that may change what a step does. A new flag counts until it is listed as one that does not.
[[nodiscard]] FlagValues flags_to_record(const Flags& flags);

/// Holds where a run stands, and what decided its course. With the engine's state, it is all that resuming needs: the
/// samples and the noise of a step follow from the seed, the step, the global batch and the data set.
struct RunRecord {
  std::int64_t step = 0;
  /// This counts the steps that were not skipped, and is the schedule's position.
  std::int64_t updates = 0;
  std::uint64_t seed = 0;
  std::int64_t global_batch = 0;
  std::int64_t samples = 0;
  /// Of the samples' names and shapes.
  std::string data_digest;
  /// This is the first group's learning rate at updates 0, 1, 2, 4, 8 and so on.
  std::vector<double> rates;
  /// This holds the planner's choices.
  std::string plan;
  /// It is empty in format 1.
  Traits traits;
  /// It is empty before format 3.
  FlagValues flags;

  [[nodiscard]] std::string to_json() const;
  /// Throws InputError, which starts with `origin`.
  [[nodiscard]] static RunRecord from_json(const std::string& text, const std::string& origin);

  /// Does what other_traits() does, for the traits and the flags.
  [[nodiscard]] std::vector<std::string> other_inputs_than(const RunRecord& saved) const;
  /// Gives a line for each thing that makes the coming steps differ from those of the run that they continue.
  [[nodiscard]] std::vector<std::string> changes_from(const RunRecord& saved) const;
};

} // namespace dt::examples
