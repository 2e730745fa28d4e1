#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/plan/search.h"

namespace dt::runtime {

/// A budget of this size limits nothing.
inline constexpr std::int64_t kBoundless = std::int64_t{1} << 50;

/// Rehearses setups, and shares out the memory that they leave over.
class Allotter {
 public:
  Allotter(const Question& question, const Stage& stage)
      : question_(question), hardware_(question.hardware), asked_(question.asked), stage_(stage) {}

  /// Both throw std::runtime_error if a rehearsal fails for another reason than memory.
  [[nodiscard]] std::vector<Record> rehearse_all(const std::vector<Trial>& trials) const;
  [[nodiscard]] Record rehearse_one(const Setup& setup, Script script) const;
  /// By how much a phase is over what a rank may take of the device.
  [[nodiscard]] std::int64_t device_excess(const PhaseRecord& phase) const;

  /// Shares out what a setup that fits the device leaves over, and rehearses the result.
  [[nodiscard]] std::optional<Verdict> settle(Setup setup, Record record, bool steady) const;
  /// Gives each of the record's phases, which had no cache, what it left of the device. Returns whether any has one.
  bool give_caches(Setup& setup, const Record& record) const;
  /// Rehearses a setup that has `changed` since its record, until nothing has to be taken back.
  [[nodiscard]] std::optional<Verdict> confirm(Setup setup, Record record, bool changed) const;

 private:
  /// Optimizer state comes first, since on disk it is both read and written.
  bool give_host_memory(Config& config, const Record& record) const;
  /// Corrects what was shared out by what its rehearsal showed to be too much.
  bool take_back(Setup& setup, const Record& record) const;

  const Question& question_;
  const HardwareBudget& hardware_;
  const Config& asked_;
  const Stage& stage_;
};

} // namespace dt::runtime
