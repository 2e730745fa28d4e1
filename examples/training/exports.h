#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "examples/support/console.h"
#include "examples/support/flags.h"
#include "examples/training/output_folder.h"
#include "examples/training/task.h"

namespace dt::examples {

/// These settings say when single files are written while training goes on. An interval of 0 is never.
struct ExportOptions {
  std::int64_t first_step = 0;
  std::int64_t every_steps = 0;
  std::int64_t every_epochs = 0;
  std::filesystem::path folder;
  /// The files' names start with this, or if it is empty with the output folder's.
  std::string name;
};

/// Continues a group of flags with those of the exports.
[[nodiscard]] FlagGroup export_flags(FlagGroup group);
[[nodiscard]] ExportOptions read_export_options(Flags& flags);

/// Writes the task's weights as single files, at the steps that were asked for.
class Exports {
 public:
  /// Throws InputError if the folder cannot be written.
  Exports(Engine& engine, ExportOptions options, std::int64_t steps_per_epoch, Console& console);

  /// Counts the files that the steps after `done`, up to `last`, will write.
  [[nodiscard]] std::int64_t count_between(std::int64_t done, std::int64_t last) const;
  /// Collective. An export that fails is reported, and costs the run nothing else.
  void after_step(std::int64_t step, const Task& task, OutputFolder& folder);
  /// Only rank 0 knows the files.
  [[nodiscard]] const std::vector<std::filesystem::path>& written() const { return written_; }

 private:
  [[nodiscard]] std::int64_t by_steps(std::int64_t step) const;
  [[nodiscard]] std::int64_t by_epochs(std::int64_t step) const;
  void write(const std::string& ending, const Task& task, OutputFolder& folder);

  Engine& engine_;
  ExportOptions options_;
  std::int64_t steps_per_epoch_;
  Console& console_;
  std::vector<std::filesystem::path> written_;
};

} // namespace dt::examples
