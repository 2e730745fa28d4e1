#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "dt/checkpoint.h"
#include "examples/support/console.h"
#include "examples/support/flags.h"
#include "examples/training/output_folder.h"
#include "examples/training/run_record.h"
#include "examples/training/task.h"

namespace dt::examples {

void describe_checkpoint_flags(boost::program_options::options_description& all);

/// A run's hold on its output folder, and the checkpoints in it. All but the getters is collective.
class Checkpoints {
 public:
  /// Make it once --output_dir and --seed have their defaults, and before either is read: it opens the checkpoint to
  /// resume from, whose seed becomes the default.
  Checkpoints(Engine& engine, Flags& flags, Console& console);

  /// Gives the record of the checkpoint that is resumed.
  [[nodiscard]] const std::optional<RunRecord>& resumed() const { return resumed_; }
  [[nodiscard]] OutputFolder& folder() { return folder_; }
  [[nodiscard]] bool due(std::int64_t step) const { return step % interval_ == 0; }
  /// Gives the step of the checkpoint that was last begun or resumed, or 0.
  [[nodiscard]] std::int64_t last_step() const { return last_step_; }
  /// Gives that checkpoint's path, or an empty one.
  [[nodiscard]] const std::filesystem::path& last() const { return last_; }
  /// Gives the most checkpoints that the steps up to `last` will have on disk at one time.
  [[nodiscard]] std::int64_t most_kept(std::int64_t last) const {
    const std::int64_t coming = (last / interval_) - (resumed_ ? resumed_->step / interval_ : 0);
    return std::max<std::int64_t>(std::min(coming, total_limit_.value_or(coming) + 1), 0);
  }

  /// Takes the output folder, before anything is written to it.
  void claim();
  /// Loads the checkpoint, if there is one, and makes the folder's checkpoints and metrics those of this run. The
  /// optimizer's settings stay as the flags made them. `trains` says whether any step will follow.
  void begin(Optimizer& optimizer, bool trains);

  /// Starts to write a checkpoint, once the last is complete.
  void save(const RunRecord& record, const Task& task, bool removes_older = true);
  /// Reports the checkpoint that was being written, if it is complete.
  void poll();
  /// Waits until no checkpoint is being written.
  void finish();

 private:
  void open_latest();
  void open_named(const std::filesystem::path& given);
  void open(const std::filesystem::path& path);
  /// The task's own files wait there until the checkpoint has its name.
  [[nodiscard]] std::filesystem::path waiting_folder() const;
  void with_task_files(const std::function<void()>& write);
  void restore(Optimizer& optimizer);
  void supersede(const std::string& own_metrics, bool continues);
  [[nodiscard]] std::string export_advice(std::int64_t step) const;

  Engine& engine_;
  Console& console_;
  std::int64_t interval_;
  std::optional<std::int64_t> total_limit_;
  std::filesystem::path cache_dir_;
  OutputFolder folder_;

  std::filesystem::path last_;
  std::int64_t last_step_ = 0;
  std::optional<Checkpoint> opened_; // Until it is loaded.
  std::optional<RunRecord> resumed_;

  std::optional<PendingCheckpoint> pending_; // It comes after the folder, so that it ends while the lock is held.
  bool advised_ = false;
};

} // namespace dt::examples
