#include "examples/training/loop.h"

#include <ATen/Context.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <exception>

#include "base/files.h"
#include "dt/errors.h"
#include "dt/plan.h"
#include "dt/rehearsal.h"
#include "examples/training/fitting.h"
#include "examples/training/held_out.h"
#include "examples/training/overview.h"
#include "examples/training/reports.h"
#include "examples/training/sample_names.h"
#include "examples/training/signals.h"
#include "examples/training/steps.h"
#include "examples/training/validation.h"

namespace dt::examples {
namespace {

class Loop {
 public:
  Loop(Engine& engine, Task& task, const TrainingOptions& options, Checkpoints& checkpoints, Console& console)
      : engine_(engine),
        task_(task),
        options_(options),
        checkpoints_(checkpoints),
        console_(console),
        record_{.seed = options.seed,
                .global_batch = options.batch_size * engine.world_size() * engine.config().gradient_accumulation_steps,
                .samples = std::ssize(task.shape_classes())},
        order_(task.shape_classes(), record_.global_batch, options.seed),
        steps_(options.steps.value_or(options.epochs * order_.steps_per_epoch())),
        timetable_{options, steps_, order_.steps_per_epoch()},
        exports_(engine, options.exports, order_.steps_per_epoch(), console),
        validates_(!task.validation_prompts().empty()),
        holds_out_(!task.held_out_classes().empty()) {}

  std::optional<std::filesystem::path> run() {
    checkpoints_.claim();
    OptimizerOptions settings = options_.optimizer;
    settings.lr *= options_.scale_lr ? static_cast<double>(record_.global_batch) : 1;
    say(describe_course(engine_, timetable_, record_.samples, settings.lr));
    identify();
    Fitting fitting(engine_, task_, options_, console_, checkpoints_.resumed() ? checkpoints_.resumed()->plan : "");
    const std::int64_t done = checkpoints_.resumed() ? checkpoints_.resumed()->step : 0;
    fitting.check_output_room(checkpoints_.most_kept(steps_), exports_.count_between(done, steps_));
    if (const auto time = modelled_time(fitting.plan_json(), timetable_, done)) {
      console_.say(*time);
    } else {
      timed_step_ = done + 2; // A first step also warms the caches up.
    }
    if (dry_run()) {
      return std::nullopt;
    }
    console_.say(describe_engine(engine_));
    fit_ = fitting.fit();
    record_.plan = fitting.plan_json();
    if (options_.allow_tf32) {
      at::globalContext().setAllowTF32CuBLAS(true);
    }
    Optimizer optimizer = fitting.start(settings);
    begin(optimizer);

    signals_.delay_stops();
    try {
      run_steps(optimizer);
      return conclude();
    } catch (const SharedFailure& failure) {
      rescue();
      if (failure.cause) {
        std::rethrow_exception(failure.cause);
      }
      engine_.barrier(); // The other rank's failure ends the job meanwhile.
      throw;
    }
  }

 private:
  std::optional<std::filesystem::path> conclude() {
    if (!is_sound()) {
      give_up(
          "the weights give no finite loss any more, so no result was saved. Lower --learning_rate, or look for NaN in "
          "the model.");
    }
    const std::vector<std::string> result = save_result();
    const auto sheet = validate_result(result);
    reports_->plot();
    reports_->name_lowest_held_out_loss();
    say(describe_files(task_, options_, result, exports_.written(), checkpoints_.last()));
    reports_->finish(result);
    return sheet;
  }

  void say(const std::vector<std::string>& lines) {
    for (const std::string& line : lines) {
      console_.say(line);
    }
  }

  void identify() {
    if (dry_run() || rehearsing()) { // Weights may be absent.
      return;
    }
    record_.traits = task_.traits();
    for (const auto& [name, trait] : record_.traits) {
      if (std::ranges::none_of(trait.forms, [&](const std::string& form) { return same_everywhere(engine_, form); })) {
        throw InputError(fmt::format(
            "the ranks do not all have the same {}. Give every machine the same files, and start again.", name));
      }
    }
    record_.flags = options_.recorded_flags;
    if (const std::optional<RunRecord>& saved = checkpoints_.resumed()) {
      name_changes(record_.other_inputs_than(*saved), saved->step);
    }
  }

  /// With no step left, a change could not reach the weights, so only an export may go on.
  void name_changes(const std::vector<std::string>& changes, std::int64_t done) {
    for (const std::string& change : changes) {
      console_.say("note: " + change);
    }
    if (!changes.empty() && steps_ > 0 && done >= steps_ && !checkpoints_.resumed()->traits.empty()) {
      throw InputError(fmt::format(
          "--resume_from_checkpoint: {} has taken all {} steps with other inputs, so the result would show nothing of "
          "the new ones. For a new run, choose another --output_dir or leave the flag out. To train on, raise "
          "--max_train_steps, and to save the old weights, set it to 0.",
          checkpoints_.last().string(), steps_));
    }
  }

  /// Takes up where the checkpoint left off, if there is one.
  void begin(Optimizer& optimizer) {
    optimizer.set_max_grad_norm(options_.max_grad_norm);
    for (std::size_t group = 0; group < optimizer.group_count(); ++group) {
      peak_rates_.push_back(optimizer.options(group).lr);
    }
    for (std::int64_t done = 0; done < steps_; done = std::max<std::int64_t>(2 * done, 1)) {
      record_.rates.push_back(options_.schedule.rate(peak_rates_.front(), done, steps_));
    }
    record_.data_digest = digest_of_samples(task_);
    const std::optional<RunRecord>& saved = checkpoints_.resumed();
    const Traits generated = task_.generated_traits();
    record_.traits.insert(generated.begin(), generated.end());
    if (saved) {
      name_changes(other_traits(generated, saved->traits), saved->step);
      record_.step = saved->step;
      record_.updates = saved->updates;
    }
    checkpoints_.begin(optimizer, record_.step < steps_);
    if (saved && record_.step >= steps_) {
      console_.say("No step is left to take, so the result is the checkpoint's weights.");
    } else if (saved) {
      for (const std::string& change : record_.changes_from(*saved)) {
        console_.say("note: " + change);
      }
    }
    reports_.emplace(engine_, options_, checkpoints_.folder(), console_, record_.step);
  }

  void run_steps(Optimizer& optimizer) {
    if (record_.step >= steps_) {
      require_updates();
      return;
    }
    Steps steps(engine_, task_, order_, fit_, {.first = record_.step + 1, .last = steps_}, options_.loader_threads);
    // A run that was stopped at this checkpoint may not have got to its images.
    if (validation_due() && (record_.step == 0 || !has_images())) {
      show_images();
    }
    Progress progress(console_, "Training", steps_, "step", record_.step);
    while (record_.step < steps_) {
      report(take_step(steps, optimizer), progress);
      exports_.after_step(record_.step, task_, checkpoints_.folder());
      const Signals::Request request = signals_.agree(engine_);
      if (record_.step == steps_) {
        require_updates(); // A checkpoint of this step would make the next start look like a finished run.
      }
      if (request.save || checkpoints_.due(record_.step)) {
        save_checkpoint();
      }
      if (record_.step == steps_) {
        break;
      }
      stop_for(request.stop);
      checkpoints_.poll();
      if (validation_due()) {
        checkpoints_.finish(); // Nothing that goes wrong in validation may cost the checkpoint.
        show_images();
        reports_->plot();
      }
    }
  }

  /// The step has been taken, so it gets its line of metrics even if the held-out loss fails.
  void report(StepMetrics metrics, Progress& progress) {
    if (metrics.step == timed_step_ && metrics.step < steps_) {
      console_.say(measured_time(timetable_, metrics.step, metrics.seconds));
    }
    try {
      if (holds_out_ && timetable_.held_out_due(metrics.step)) {
        metrics.validation_loss =
            held_out_loss(engine_, task_, fit_, metrics.step, [&] { return Signals::stop_is_asked(engine_); });
      }
    } catch (const SharedFailure&) {
      reports_->step(metrics, progress);
      throw;
    }
    reports_->step(metrics, progress);
  }

  /// A weight that is not finite stays so, and the loss need not show it. So it ends the run at once.
  [[nodiscard]] bool is_sound() {
    if (sound_step_ == record_.step) {
      return true;
    }
    const std::string own = engine_.rank() == 0 ? first_non_finite(task_.trained_weights()) : "";
    for (const std::string& name : merge_lines(engine_, {own})) {
      give_up(
          fmt::format(R"(the weight "{}" is not finite, so no result was saved. Lower --learning_rate, or look for )"
                      "NaN in the model.",
                      name));
    }
    if (loss_is_finite(engine_, task_, order_, record_.step)) {
      sound_step_ = record_.step;
    }
    return sound_step_ == record_.step;
  }

  /// Weights that have diverged must neither become the latest checkpoint nor push an older one out.
  void save_checkpoint() {
    if (checkpoints_.last_step() == record_.step) {
      return;
    }
    if (is_sound()) {
      checkpoints_.save(record_, task_);
    } else {
      console_.say(
          fmt::format("warning: step {} gets no checkpoint, since its weights give no finite loss.", record_.step));
    }
  }

  /// A skipped step counts as a step, but does not advance the schedule.
  StepMetrics take_step(Steps& steps, Optimizer& optimizer) {
    for (std::size_t group = 0; group < peak_rates_.size(); ++group) {
      optimizer.options(group).lr = options_.schedule.rate(peak_rates_[group], record_.updates, steps_);
    }
    try {
      const StepMetrics metrics = steps.take(optimizer);
      const std::int64_t step = ++record_.step;
      record_.updates += metrics.skipped ? 0 : 1;
      if (metrics.skipped) {
        console_.say(fmt::format("Step {} changed nothing: its gradient was not finite. {}.", step,
                                 engine_.dtype() == at::kHalf ? "In fp16 that is how the loss scale is found"
                                                              : "It took " + samples_from(step, 8)));
      }
      return metrics;
    } catch (const NonFiniteGradient& error) {
      ++record_.step;
      give_up(error.what());
    }
  }

  /// Ends a run whose steps were all skipped, counted from its first step or from the checkpoint that it resumed.
  void require_updates() {
    const std::optional<RunRecord>& saved = checkpoints_.resumed();
    const bool never = record_.step > 0 && record_.updates == 0;
    if (never || (saved && record_.step > saved->step && record_.updates == saved->updates)) {
      give_up(fmt::format(
          "the gradient was not finite on any step{}, so nothing was learnt. {} for NaN or infinity in the model and "
          "the data.",
          never ? "" : " since the checkpoint",
          engine_.dtype() == at::kHalf ? "fp16 may need 16 steps to find its loss scale: train for longer, or look"
                                       : "Look"));
    }
  }

  [[noreturn]] void give_up(const std::string& cause) {
    checkpoints_.finish();
    const std::int64_t first = std::max<std::int64_t>(record_.step - kHopelessSteps + 1, 1);
    const bool behind = !checkpoints_.last().empty() && checkpoints_.last_step() < record_.step;
    const std::string way_back = !behind ? "" : "\nThe last sound checkpoint is " + checkpoints_.last().string();
    throw NonFiniteGradient(
        fmt::format("{}\nSteps {} to {} took {}{}", cause, first, record_.step, samples_from(first, 40), way_back));
  }

  [[nodiscard]] std::string samples_from(std::int64_t first, std::size_t most) {
    return name_samples(task_, order_, record_.global_batch, first, record_.step, most);
  }

  void stop_for(int signal) {
    if (signal != 0) {
      checkpoints_.finish();
      throw Interrupted(signal,
                        fmt::format("stopped by SIG{} after step {}. To go on, add --resume_from_checkpoint latest.",
                                    ::sigabbrev_np(signal), record_.step));
    }
  }

  /// This comes before the last validation, so that nothing that goes wrong there costs the result. Returns its files,
  /// on rank 0.
  std::vector<std::string> save_result() {
    enter_phase(engine_, "saving");
    std::vector<std::string> files;
    const auto publish = [&] {
      files = checkpoints_.folder().publish_result([&](const std::filesystem::path& folder) { task_.save(folder); },
                                                   options_.services.card.base_model);
    };
    fail_together(engine_, engine_.rank() == 0 ? failure_of(publish) : nullptr);
    console_.say("Saved the result in " + options_.output_dir.string());
    return files;
  }

  /// Does what lies between saving the result and uploading it. Returns the sheet of the last validation, if any.
  std::optional<std::filesystem::path> validate_result(const std::vector<std::string>& result) {
    try {
      checkpoints_.finish();
      const auto sheet = validates_ ? std::optional(draw_images()) : std::nullopt;
      signals_.allow_stops();
      if (const int signal = signals_.agree(engine_).stop; signal != 0) {
        throw Interrupted(signal, "stopped by a signal, after the result was saved.");
      }
      return sheet;
    } catch (...) {
      reports_->skip_upload(result);
      throw;
    }
  }

  /// Keeps the training of a run that has failed. The first failure is the one to report.
  void rescue() {
    try {
      try {
        if (record_.updates > 0) {
          save_checkpoint();
        }
      } catch (const SharedFailure&) {
        // The weights are finite, but their loss cannot be tried. So this checkpoint pushes no older one out.
        checkpoints_.save(record_, task_, /*removes_older=*/false);
      }
      checkpoints_.finish();
    } catch (const std::runtime_error& error) {
      console_.say(fmt::format("warning: {}", error.what()));
    }
  }

  [[nodiscard]] bool validation_due() const {
    return validates_ && (record_.step == 0 ? options_.validate_untrained : timetable_.images_due(record_.step));
  }

  [[nodiscard]] bool has_images() const {
    return anywhere(engine_,
                    is_file(options_.output_dir / "validation" / fmt::format("step-{}", record_.step) / "sheet.png"));
  }

  std::filesystem::path draw_images() {
    std::filesystem::path sheet = validate(engine_, task_, options_, fit_, checkpoints_.folder(), record_.step, [&] {
      if (const Signals::Request request = signals_.agree(engine_); request.save) {
        save_checkpoint();
        checkpoints_.finish();
        stop_for(request.stop);
      }
    });
    reports_->images(record_.step, sheet);
    return sheet;
  }

  void show_images() { console_.say(fmt::format("Images after step {}: {}", record_.step, draw_images().string())); }

  Engine& engine_;
  Task& task_;
  const TrainingOptions& options_;
  Checkpoints& checkpoints_;
  Console& console_;
  Signals signals_;
  RunRecord record_;
  SampleOrder order_;
  std::int64_t steps_;
  Timetable timetable_;
  Exports exports_;
  bool validates_;
  bool holds_out_;
  /// Where the plan models no time, this step's is taken for that of all.
  std::int64_t timed_step_ = 0;
  /// This is the last step whose weights were found sound.
  std::int64_t sound_step_ = -1;
  MemoryChoices fit_;
  std::vector<double> peak_rates_;
  std::optional<Reports> reports_;
};

} // namespace

std::optional<std::filesystem::path> train(Engine& engine, Task& task, const TrainingOptions& options,
                                           Checkpoints& checkpoints, Console& console) {
  return Loop(engine, task, options, checkpoints, console).run();
}

} // namespace dt::examples
