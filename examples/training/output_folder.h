#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <vector>

#include "dt/engine.h"
#include "examples/support/console.h"

namespace dt::examples {

/// A run's output folder, of which each machine may have its own. All but the path getters is collective.
class OutputFolder {
 public:
  OutputFolder(Engine& engine, std::filesystem::path path, Console& console);
  ~OutputFolder();
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path checkpoint(std::int64_t step) const;
  [[nodiscard]] std::filesystem::path metrics() const { return path_ / "metrics.jsonl"; }

  /// Makes the folder and locks it, until this object or its process ends. Throws InputError if another run has it.
  void claim();
  /// The steps of the checkpoints that any machine has, ascending.
  [[nodiscard]] std::vector<std::int64_t> checkpoint_steps() const;
  /// Moves those checkpoints, with a copy of the metrics, into a new folder, and returns that.
  [[nodiscard]] std::filesystem::path set_aside(const std::vector<std::int64_t>& steps) const;
  /// For rank 0 alone. Calls `save`, and then moves into a new folder whatever weights of an earlier result it has not
  /// replaced, since they would pass for part of the new one. `input` stays.
  void replace_result(const std::function<void()>& save, const std::filesystem::path& input) const;
  /// Removes what killed runs left of checkpoints that they were writing or removing.
  void sweep() const;

 private:
  void lock();

  Engine& engine_;
  std::filesystem::path path_;
  Console& console_;
  bool claimed_ = false;
  int lock_ = -1; // On rank 0.
};

/// Collective. Whether it holds on any rank.
[[nodiscard]] bool anywhere(Engine& engine, bool holds);

} // namespace dt::examples
