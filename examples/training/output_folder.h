#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "dt/engine.h"
#include "examples/data/ranks.h"
#include "examples/support/console.h"

namespace dt::examples {

/// This is the path of the plot of the losses, from the output folder.
inline constexpr const char* kLossPlot = "validation/loss.svg";

/// This is a run's output folder, of which each machine may have its own. All but the path getters is collective.
class OutputFolder {
 public:
  OutputFolder(Engine& engine, std::filesystem::path path, Console& console);
  ~OutputFolder();
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path checkpoint(std::int64_t step) const;
  [[nodiscard]] std::filesystem::path metrics() const { return path_ / "metrics.jsonl"; }

  /// Makes the folder and locks it, until this object or its process ends. Throws InputError if another run has it,
  /// or if its file system cannot rename, as checkpoints and results need.
  void claim();
  /// Gives the steps of the checkpoints that any machine has, ascending.
  [[nodiscard]] std::vector<std::int64_t> checkpoint_steps() const;
  /// Moves those checkpoints, the plot and the images of steps after `last_kept` into this run's superseded-N/, with
  /// a copy of the metrics and the plan. Returns that folder.
  [[nodiscard]] std::filesystem::path set_aside(const std::vector<std::int64_t>& steps, std::int64_t last_kept);
  /// Rank 0 calls it alone. Has `save` write the result into an empty folder, and only then moves it in. Whatever it
  /// would replace goes to superseded-N/, as do other weights that would pass for part of it, but for `input`. Returns
  /// the result's files, from the output folder.
  [[nodiscard]] std::vector<std::string> publish_result(const std::function<void(const std::filesystem::path&)>& save,
                                                        const std::filesystem::path& input);
  /// Rank 0 calls it alone, before it writes `names` under `root`. Moves those that exist into superseded-N/ there.
  void make_way(const std::filesystem::path& root, const std::set<std::filesystem::path>& names);
  /// Rank 0 calls it alone. Makes the plan at file_for_plan() that of the folder's run, or drops it.
  void adopt_plan(bool keep) const;
  /// Removes what killed runs left of checkpoints that they were writing or removing.
  void sweep() const;

 private:
  /// Each is a path and its new name.
  using Moves = std::vector<std::pair<std::filesystem::path, std::filesystem::path>>;

  void lock();
  /// Sets aside those of `names` that exist, and then makes the `arrivals`. If one move fails, all are undone.
  void replace(const std::filesystem::path& root, const std::set<std::filesystem::path>& names, const Moves& arrivals);
  [[nodiscard]] std::set<std::filesystem::path> earlier_result(const std::filesystem::path& input) const;

  Engine& engine_;
  std::filesystem::path path_;
  Console& console_;
  bool claimed_ = false;
  /// This run's superseded-N/ in each folder in which it has set something aside.
  std::map<std::filesystem::path, std::filesystem::path> superseded_;
  int lock_ = -1; // Only rank 0 holds it.
};

/// Says where a new run's plan goes. While the folder holds a run, that is beside the run's own plan.
[[nodiscard]] std::filesystem::path file_for_plan(const std::filesystem::path& output_dir);

} // namespace dt::examples
