#include "examples/training/overview.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "base/files.h"
#include "base/text.h"
#include "examples/training/held_out.h"
#include "examples/training/output_folder.h"
#include "examples/training/validation.h"

namespace dt::examples {
namespace {

/// Subjects and ControlNets alike take hundreds of steps at the least.
constexpr std::int64_t kShortRun = 100;

std::string in_words(double seconds) {
  constexpr double kMinute = 60;
  constexpr double kHour = 60 * kMinute;
  if (seconds < 2 * kMinute) {
    return fmt::format("{:.0f} seconds", std::max(seconds, 2.0));
  }
  return seconds < 2 * kHour ? fmt::format("{:.0f} minutes", seconds / kMinute)
                             : fmt::format("{:.1f} hours", seconds / kHour);
}

/// Counts `first` and every `interval` steps after it, and the run's last step if it is none of those.
std::int64_t count_until(std::int64_t step, std::int64_t first, std::int64_t interval, std::int64_t last) {
  const auto regular = [&](std::int64_t until) { return until < first ? 0 : ((until - first) / interval) + 1; };
  return step < last ? regular(step) : regular(last - 1) + 1;
}

void note_harmful_defaults(const Engine& engine, const Timetable& timetable, std::vector<std::string>& lines) {
  const TrainingOptions& options = timetable.options;
  const std::int64_t steps = timetable.steps;
  if (engine.dtype() == at::kFloat && !engine.device().is_cpu()) {
    lines.emplace_back(
        "note: this run computes in fp32. --mixed_precision bf16 (fp16 before Ampere) halves the bytes that a step "
        "holds and moves, and is usually at least twice as fast.");
  }
  if (!options.steps && steps < kShortRun) {
    lines.push_back(
        fmt::format("note: --num_train_epochs {} ends the run after step {}, and a model needs hundreds to learn. Pass "
                    "--max_train_steps, such as 500.",
                    options.epochs, steps));
  }
  const std::int64_t warmup = options.schedule.shape == LrSchedule::Shape::Constant ? 0 : options.schedule.warmup_steps;
  if (steps > 0 && 2 * warmup > steps) {
    lines.push_back(fmt::format(
        "note: the warm-up of {} steps {}. Lower --lr_warmup_steps, to {} for example.", warmup,
        warmup < steps
            ? "takes most of the run"
            : fmt::format("outlasts the run, so the rate reaches only {}% of its peak", 100 * (steps - 1) / warmup),
        steps / 10));
  }
}

} // namespace

std::int64_t Timetable::images_until(std::int64_t step) const {
  return options.validation_epochs
             ? count_until(step, steps_per_epoch, *options.validation_epochs * steps_per_epoch, steps)
             : count_until(step, options.validation_steps, options.validation_steps, steps);
}

std::int64_t Timetable::held_out_until(std::int64_t step) const {
  const std::int64_t interval = options.held_out_steps.value_or(options.held_out_epochs * steps_per_epoch);
  return count_until(step, interval, interval, steps);
}

std::vector<std::string> describe_course(const Engine& engine, const Timetable& timetable, std::int64_t samples,
                                         double rate) {
  const TrainingOptions& options = timetable.options;
  const std::int64_t accumulation = engine.config().gradient_accumulation_steps;
  std::vector lines = {
      fmt::format("Optimizer: {}, at a peak rate of {:g}. Schedule: {}. Epochs: {:.4g}.", options.optimizer.rule, rate,
                  options.schedule_name,
                  static_cast<double>(timetable.steps) / static_cast<double>(timetable.steps_per_epoch)),
      fmt::format("Samples: {}. Steps: {}, of {} each (ranks {} x batch {} x accumulation {}). Seed: {}.", samples,
                  timetable.steps, options.batch_size * engine.world_size() * accumulation, engine.world_size(),
                  options.batch_size, accumulation, options.seed)};
  if (options.allow_tf32 && !engine.device().is_cuda()) {
    lines.emplace_back("note: --allow_tf32 has no effect: only CUDA has TF32.");
  }
  note_harmful_defaults(engine, timetable, lines);
  return lines;
}

std::optional<std::string> modelled_time(const std::string& plan_json, const Timetable& timetable, std::int64_t done) {
  auto plan = nlohmann::json::parse(plan_json);
  if (!plan["seconds_per_step"].is_number() || done >= timetable.steps) {
    return std::nullopt;
  }
  const auto seconds_of = [&](const char* phase, std::int64_t times) {
    const nlohmann::json& seconds = plan["phases"][phase]["seconds"];
    return seconds.is_number() ? seconds.get<double>() * static_cast<double>(times) : 0;
  };
  const std::int64_t sheets = timetable.images_until(timetable.steps) - timetable.images_until(done);
  const double validating =
      seconds_of(kSampling, sheets) + seconds_of(kDecoding, sheets) +
      seconds_of(kHeldOutPhase, timetable.held_out_until(timetable.steps) - timetable.held_out_until(done));
  const double training = plan["seconds_per_step"].get<double>() * static_cast<double>(timetable.steps - done);
  return fmt::format("Expected time: about {} from the first step on, {:.0f}% of it validation, as modelled for {}.",
                     in_words(training + validating), 100 * validating / (training + validating),
                     plan["card"].get<std::string>());
}

std::string measured_time(const Timetable& timetable, std::int64_t step, double seconds) {
  return fmt::format("Expected time: about {} more without validation, as measured on step {}.",
                     in_words(seconds * static_cast<double>(timetable.steps - step)), step);
}

std::vector<std::string> describe_files(const Task& task, const TrainingOptions& options,
                                        const std::vector<std::string>& result,
                                        const std::vector<std::filesystem::path>& exports,
                                        const std::filesystem::path& checkpoint) {
  std::vector<std::string> lines = {"The run has left these in " + options.output_dir.string() + ":"};
  const auto add = [&](const std::string& name, const std::string& use) {
    lines.push_back(fmt::format("  {}: {}", name, use));
  };
  std::vector<std::string> folders;
  for (const std::string& file : result) {
    const std::size_t slash = file.find('/');
    if (slash == std::string::npos) {
      add(file, task.what_opens(file));
    } else if (folders.empty() || folders.back() != file.substr(0, slash + 1)) {
      folders.push_back(file.substr(0, slash + 1));
    }
  }
  if (!folders.empty()) {
    add(fmt::to_string(fmt::join(folders, ", ")), "the pipeline's parts");
  }
  const auto add_if_there = [&](const std::filesystem::path& path, const std::string& use) {
    if (std::error_code ignored; !path.empty() && std::filesystem::exists(path, ignored)) {
      const std::string inside = path.lexically_relative(options.output_dir).string();
      add((inside.empty() || inside.starts_with("..") ? path.string() : inside) + (is_folder(path) ? "/" : ""), use);
    }
  };
  if (!exports.empty()) {
    add_if_there(exports.back(), fmt::format("the latest of {} exports, which ComfyUI opens", exports.size()));
  }
  add_if_there(checkpoint, "the latest checkpoint, for --resume_from_checkpoint");
  if (!task.validation_prompts().empty()) {
    add_if_there(options.output_dir / "validation", "the images of each validation, and a sheet.png of them all");
  }
  add_if_there(options.output_dir / kLossPlot, "a plot of the losses, for a web browser");
  add_if_there(options.output_dir / "metrics.jsonl", "a line of JSON for each step");
  if (const auto logs = options.output_dir / options.services.logging_dir; options.services.tensorboard) {
    add_if_there(logs, "tensorboard --logdir " + shell_quoted(logs.string()));
  }
  add_if_there(options.output_dir / "plan.json", "the plan for memory");
  add_if_there(options.cache_dir, "your encoded images and captions, which you may delete and should not publish");
  return lines;
}

} // namespace dt::examples
