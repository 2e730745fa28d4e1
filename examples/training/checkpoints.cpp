#include "examples/training/checkpoints.h"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

#include "base/files.h"
#include "base/text.h"
#include "dt/rehearsal.h"
#include "examples/training/options.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;

constexpr const char* kRecordName = "run";
/// The lines so far travel with the checkpoint, so that they match it wherever it is resumed.
constexpr const char* kMetricsName = "metrics.jsonl";

std::string span_of(const std::vector<std::int64_t>& steps) {
  return steps.size() == 1 ? fmt::format("checkpoint-{}", steps.front())
                           : fmt::format("checkpoint-{} to checkpoint-{}", steps.front(), steps.back());
}

} // namespace

void describe_checkpoint_flags(boost::program_options::options_description& all) {
  FlagGroup("Checkpoints")
      .integer("checkpointing_steps", 500, "save all that resuming needs, as checkpoint-N, every so many steps")
      .integer("checkpoints_total_limit", {}, "keep only so many of the newest checkpoints")
      .text("resume_from_checkpoint", "WHICH", nullptr, "a checkpoint's path, its name in --output_dir, or latest")
      .add_to(all);
}

Checkpoints::Checkpoints(Engine& engine, Flags& flags, Console& console)
    : engine_(engine),
      console_(console),
      interval_(flags.integer("checkpointing_steps", 1)),
      total_limit_(flags.integer_if_set("checkpoints_total_limit", 1)),
      cache_dir_(read_cache_dir(flags)),
      folder_(engine, flags.path("output_dir"), console) {
  if (rehearsing() || flags.text("resume_from_checkpoint").empty()) { // Scripts pass "$RESUME", which may be empty.
    return;
  }
  if (anywhere(engine_, is_folder(folder_.path()))) {
    claim(); // A run that is still going might remove the checkpoint, or add a later one.
  }
  const fs::path path = flags.path("resume_from_checkpoint");
  if (const fs::path given = path.has_filename() ? path : path.parent_path(); given == "latest") {
    open_latest();
  } else {
    open_named(given);
  }
  if (resumed_) {
    flags.set_default("seed", static_cast<std::int64_t>(resumed_->seed));
  }
}

void Checkpoints::open(const fs::path& path) {
  opened_ = Checkpoint::open(engine_, path);
  const auto record = opened_->shared().find(kRecordName);
  resumed_ = RunRecord::from_json(record != opened_->shared().end() ? record->second : "", path.string());
  last_ = path;
  last_step_ = resumed_->step;
}

void Checkpoints::open_latest() {
  const std::vector<std::int64_t> steps = folder_.checkpoint_steps();
  if (steps.empty()) {
    console_.say(
        fmt::format("{} holds no checkpoint, so training starts from the beginning.", folder_.path().string()));
    return;
  }
  for (const std::int64_t step : std::views::reverse(steps)) {
    try {
      open(folder_.checkpoint(step));
      return;
    } catch (const DamagedCheckpoint& damage) {
      console_.say(fmt::format("warning: {} It is passed over.", damage.what()));
    }
  }
  throw InputError(
      fmt::format("{} holds {}, but no checkpoint there is sound. Restore one from a copy, or leave out "
                  "--resume_from_checkpoint to start from the beginning.",
                  folder_.path().string(), span_of(steps)));
}

// diffusers' scripts look in --output_dir for the last part of whatever is given, so that is the last resort.
void Checkpoints::open_named(const fs::path& given) {
  const fs::path inside = folder_.path() / given.filename();
  for (const fs::path& path : given.has_parent_path() ? std::vector{given, inside} : std::vector{inside, given}) {
    if (anywhere(engine_, is_folder(path))) {
      open(path);
      return;
    }
  }
  const std::vector<std::int64_t> steps = folder_.checkpoint_steps();
  Flags::refuse("resume_from_checkpoint",
                fmt::format("names {}, which is no folder. {} holds {}. Give a checkpoint's path or name, or latest.",
                            given.string(), folder_.path().string(), steps.empty() ? "none" : span_of(steps)));
}

void Checkpoints::claim() {
  if (!rehearsing() && !dry_run()) {
    folder_.claim();
  }
}

void Checkpoints::begin(Optimizer& optimizer, bool trains) {
  std::string metrics;
  if (opened_) {
    restore(optimizer);
    const auto saved = opened_->shared().find(kMetricsName);
    metrics = saved != opened_->shared().end() ? saved->second : "";
    opened_.reset(); // Its open files would keep their space on the disk after it is removed.
  }
  folder_.sweep();
  std::error_code ignored;
  const bool continues =
      anywhere(engine_, resumed_ && fs::equivalent(fs::absolute(last_).parent_path(), folder_.path(), ignored));
  // An export of one of the folder's own checkpoints leaves the rest of that run where it is.
  const bool only_exports = continues && !trains;
  if (!only_exports) {
    supersede(metrics, continues);
  }
  if (engine_.rank() == 0) {
    const bool takes_over = !only_exports || !is_file(folder_.metrics());
    folder_.adopt_plan(takes_over);
    if (takes_over) {
      write_file(folder_.metrics(), metrics);
    }
  }
}

void Checkpoints::restore(Optimizer& optimizer) {
  std::vector<OptimizerOptions> settings;
  for (std::size_t group = 0; group < optimizer.group_count(); ++group) {
    settings.push_back(optimizer.options(group));
  }
  opened_->restore(engine_);
  for (std::size_t group = 0; group < settings.size(); ++group) {
    optimizer.options(group) = settings[group];
  }
  console_.say(fmt::format("Resumed from {}, after step {}.", last_.string(), resumed_->step));
}

// Checkpoints that this run does not descend from must not be overwritten, nor count as its latest.
void Checkpoints::supersede(const std::string& own_metrics, bool continues) {
  std::vector<std::int64_t> steps = folder_.checkpoint_steps();
  std::erase_if(steps, [&](std::int64_t step) { return continues && step <= resumed_->step; });
  // A run that is continued may have gone on past its checkpoint.
  const std::string metrics = is_file(folder_.metrics()) ? read_file(folder_.metrics()) : "";
  if (steps.empty() && !anywhere(engine_, continues ? !own_metrics.starts_with(metrics) : !metrics.empty())) {
    return;
  }
  const fs::path target = folder_.set_aside(steps, continues ? resumed_->step : -1);
  if (steps.empty()) {
    console_.say(fmt::format("note: the earlier run's metrics and images are now in {}.", target.string()));
  } else {
    console_.say(
        fmt::format("warning: this run does not continue from {}, now in {}. Remove that when you need it no "
                    "more, or stop and pass --resume_from_checkpoint {}.",
                    span_of(steps), target.string(),
                    shell_quoted((target / folder_.checkpoint(steps.back()).filename()).string())));
  }
}

void Checkpoints::save(const RunRecord& record, const Task& task, bool removes_older) {
  finish();
  with_task_files([&] { task.save_for_checkpoint(waiting_folder()); });
  CheckpointOptions options{.shared = {{kRecordName, record.to_json()}}};
  if (engine_.rank() == 0 && is_file(folder_.metrics())) {
    const std::string metrics = read_file(folder_.metrics());
    options.shared[kMetricsName] = metrics.substr(0, metrics.rfind('\n') + 1); // A full disk leaves half a line.
  }
  if (total_limit_ && removes_older) {
    const std::vector<std::int64_t> steps = folder_.checkpoint_steps();
    const std::int64_t older = std::ranges::lower_bound(steps, record.step) - steps.begin();
    for (std::int64_t index = 0; index < older + 1 - *total_limit_; ++index) {
      options.replaces.push_back(folder_.checkpoint(steps[index]));
    }
  }
  pending_ = save_checkpoint(engine_, folder_.checkpoint(record.step), options);
  last_ = folder_.checkpoint(record.step);
  last_step_ = record.step;
}

// With this name, the next start removes what a killed run left.
fs::path Checkpoints::waiting_folder() const {
  return folder_.path() / ".checkpoint-weights.partial-0";
}

// A resume needs none of those files, so their failure must not cost the checkpoint.
void Checkpoints::with_task_files(const std::function<void()>& write) {
  try {
    if (engine_.rank() == 0) {
      write();
    }
  } catch (const std::runtime_error& error) {
    console_.say(fmt::format("note: a checkpoint gets no copy of its weights for diffusers: {}", error.what()));
  }
}

void Checkpoints::poll() {
  if (pending_ && !anywhere(engine_, !pending_->ready())) {
    finish();
  }
}

void Checkpoints::finish() {
  if (pending_) {
    const auto discard = c10::make_scope_exit([&] { with_task_files([&] { fs::remove_all(waiting_folder()); }); });
    std::exchange(pending_, std::nullopt)->wait();
    bool loads = false;
    with_task_files([&] {
      std::error_code absent;
      for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(waiting_folder(), absent), {})) {
        fs::rename(file, last_ / file.filename());
        loads = true;
      }
    });
    console_.say("Saved " + last_.string());
    if (!std::exchange(advised_, true)) {
      console_.say(loads ? "diffusers' load_lora_weights takes that folder as it is." : export_advice(last_step_));
    }
  }
}

std::string Checkpoints::export_advice(std::int64_t step) const {
  return fmt::format(
      "To get its weights as diffusers loads them, add to this run's command: --resume_from_checkpoint {} "
      "--max_train_steps 0 --cache_dir {} --output_dir NEW_FOLDER",
      shell_quoted(folder_.checkpoint(step).string()), shell_quoted(cache_dir_.string()));
}

} // namespace dt::examples
