#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "dt/engine.h"
#include "examples/services/services.h"
#include "examples/support/console.h"
#include "examples/training/options.h"
#include "examples/training/output_folder.h"
#include "examples/training/steps.h"

namespace dt::examples {

/// Tells of a run's course: in metrics.jsonl, on the progress bar, and to the trackers. Every rank makes the calls.
class Reports {
 public:
  Reports(Engine& engine, const TrainingOptions& options, OutputFolder& folder, Console& console,
          std::int64_t steps_done);

  /// Collective. Throws SharedFailure if the metrics cannot be written.
  void step(const StepMetrics& metrics, Progress& progress);
  void images(std::int64_t step, const std::filesystem::path& sheet);
  /// Draws the losses so far, those before a resume among them.
  void plot();
  void name_lowest_held_out_loss();
  /// Collective. Closes the trackers, and uploads the result's files, which rank 0 names. Throws Failure if that fails.
  void finish(const std::vector<std::string>& result);
  /// A run that ends between its result and finish() calls it, and may do so on one rank alone.
  void skip_upload(const std::vector<std::string>& result);

 private:
  Engine& engine_;
  Console& console_;
  std::filesystem::path metrics_;
  std::optional<Services> services_; // Only rank 0 has them.
  bool stepped_ = false;
  /// The progress bar shows the last held-out loss in these words.
  std::string held_out_;
};

/// Gives one sentence on its ranks, device and placement.
[[nodiscard]] std::string describe_engine(const Engine& engine);

} // namespace dt::examples
