#include "examples/training/loop.h"

#include <ATen/Context.h>
#include <fmt/format.h>
#include <sys/resource.h>

#include "examples/fitting/steps.h"
#include "examples/fitting/validation.h"
#include "examples/support/files.h"
#include "examples/training/metrics.h"

namespace dt::examples {
namespace {

std::string describe(const Engine& engine) {
  const Config& config = engine.config();
  const auto place = [](Offload offload) {
    return offload == Offload::Cpu ? "offloaded to the host" : "not offloaded";
  };
  const char* device = "the simulated device";
  if (config.device != DeviceKind::Sim) {
    device = engine.device().is_cuda() ? "CUDA" : "the CPU";
  }
  const char* precision = "fp32";
  if (config.mixed_precision != Precision::Fp32) {
    precision = config.mixed_precision == Precision::Bf16 ? "bf16" : "fp16";
  }
  return fmt::format("Running {} rank{} on {} in {}: ZeRO stage {}, optimizer {}, parameters {}.", engine.world_size(),
                     engine.world_size() == 1 ? "" : "s", device, precision, config.zero_stage.value_or(0),
                     place(config.offload_optimizer_device), place(config.offload_param_device));
}

/// The device's peak over the step; on the CPU, this process's peak so far.
std::string describe_memory(const StepMetrics& metrics) {
  if (metrics.peak_device_bytes) {
    return "device " + format_bytes(*metrics.peak_device_bytes);
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return "memory " + format_bytes(usage.ru_maxrss * 1024);
}

class Loop {
 public:
  Loop(Engine& engine, Task& task, const TrainingOptions& options, Console& console)
      : engine_(engine),
        task_(task),
        options_(options),
        console_(console),
        accumulation_(engine.config().gradient_accumulation_steps),
        global_batch_(options.batch_size * engine.world_size() * accumulation_),
        order_(task.shape_classes(), global_batch_, options.seed),
        steps_(options.steps.value_or(options.epochs * order_.steps_per_epoch())),
        validates_(!task.validation_prompts().empty()),
        fit_{.micro_batch = options.batch_size, .recompute = options.recompute} {}

  std::optional<std::filesystem::path> run() {
    if (engine_.rank() == 0) {
      make_writable_folder(options_.output_dir, "--output_dir");
      metrics_.emplace(options_.output_dir / "metrics.jsonl");
    }
    engine_.barrier(); // So that a bad --output_dir is not reported as a bad cache inside it.
    announce();
    if (options_.allow_tf32) {
      at::globalContext().setAllowTF32CuBLAS(true);
    }
    AdamW adamw = options_.adamw;
    adamw.lr *= options_.scale_lr ? static_cast<double>(global_batch_) : 1;
    task_.generate(fit_);
    task_.encode(fit_);
    Optimizer optimizer = task_.start(adamw, fit_);
    optimizer.set_max_grad_norm(options_.max_grad_norm);
    for (std::size_t group = 0; group < optimizer.group_count(); ++group) {
      peak_rates_.push_back(optimizer.options(group).lr);
    }

    run_steps(optimizer);

    // Saved first, so that nothing that goes wrong in validation costs the result.
    if (engine_.rank() == 0) {
      task_.save(options_.output_dir);
    }
    engine_.barrier();
    console_.say("Saved the result in " + options_.output_dir.string());
    return validates_ ? std::optional(validate(engine_, task_, options_, fit_, steps_)) : std::nullopt;
  }

 private:
  void announce() {
    console_.say(describe(engine_));
    console_.say(fmt::format("Samples: {}. Steps: {}, of {} each (ranks {} x batch {} x accumulation {}). Seed: {}.",
                             task_.shape_classes().size(), steps_, global_batch_, engine_.world_size(),
                             options_.batch_size, accumulation_, options_.seed));
    if (options_.allow_tf32 && !engine_.device().is_cuda()) {
      console_.say("note: --allow_tf32 has no effect: only CUDA has TF32.");
    }
  }

  void run_steps(Optimizer& optimizer) {
    Steps steps(engine_, task_, order_, fit_, {.first = 1, .last = steps_}, options_.loader_threads);
    if (options_.validate_untrained && steps_ > 0) {
      show_pictures(0);
    }
    Progress progress(console_, "Training", steps_, "step");
    for (std::int64_t step = 1; step <= steps_; ++step) {
      for (std::size_t group = 0; group < peak_rates_.size(); ++group) {
        optimizer.options(group).lr = options_.schedule.rate(peak_rates_[group], updates_, steps_);
      }
      const auto [metrics, skipped] = steps.take(optimizer);
      count_update(step, skipped);
      task_.after_step(step);
      if (metrics_) {
        metrics_->append(metrics);
      }
      progress.update(step, fmt::format("loss {:.4f}  {}", metrics.loss, describe_memory(metrics)));
      if (step % options_.validation_steps == 0 && step < steps_) {
        show_pictures(step);
      }
    }
  }

  /// A skipped step counts as a step, but does not advance the schedule.
  void count_update(std::int64_t step, bool skipped) {
    if (!skipped) {
      ++updates_;
      return;
    }
    const bool scaled = engine_.dtype() == at::kHalf;
    console_.say(fmt::format("Step {} changed nothing: its gradient was not finite.{}", step,
                             scaled ? " In fp16 that is how the loss scale is found." : ""));
  }

  void show_pictures(std::int64_t step) {
    if (validates_) {
      console_.say(
          fmt::format("Pictures after step {}: {}", step, validate(engine_, task_, options_, fit_, step).string()));
    }
  }

  Engine& engine_;
  Task& task_;
  const TrainingOptions& options_;
  Console& console_;
  std::int64_t accumulation_;
  std::int64_t global_batch_;
  SampleOrder order_;
  std::int64_t steps_;
  bool validates_;
  Fit fit_;
  std::optional<MetricsFile> metrics_; // On rank 0.
  std::vector<double> peak_rates_;
  std::int64_t updates_ = 0;
};

} // namespace

std::optional<std::filesystem::path> train(Engine& engine, Task& task, const TrainingOptions& options,
                                           Console& console) {
  return Loop(engine, task, options, console).run();
}

} // namespace dt::examples
