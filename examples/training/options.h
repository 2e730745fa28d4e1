#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "dt/optimizer.h"
#include "examples/services/options.h"
#include "examples/support/flags.h"
#include "examples/training/exports.h"
#include "examples/training/lr_schedule.h"
#include "examples/training/run_record.h"

namespace dt::examples {

/// Holds the settings that every trainer has.
struct TrainingOptions {
  std::filesystem::path output_dir;
  std::filesystem::path cache_dir;
  std::uint64_t seed = 0;
  /// This counts for each rank and micro-batch.
  std::int64_t batch_size = 1;
  /// This is the samples that a rank computes at once. Without it, the planner decides.
  std::optional<std::int64_t> micro_batch;
  /// Without it, `epochs` decides.
  std::optional<std::int64_t> steps;
  std::int64_t epochs = 1;
  int loader_threads = 1;
  bool allow_tf32 = false;
  /// The user asked for it. Otherwise the planner decides.
  bool recompute = false;

  OptimizerOptions optimizer;
  bool scale_lr = false;
  std::optional<double> max_grad_norm;
  LrSchedule schedule;
  std::string schedule_name;

  std::int64_t validation_steps = 1;
  /// If set, it counts instead: validation follows the first epoch, and every so many after it.
  std::optional<std::int64_t> validation_epochs;
  std::int64_t images_per_prompt = 1;
  bool validate_untrained = false;
  /// The held-out loss is measured every so many steps if that is set, and else every so many epochs.
  std::optional<std::int64_t> held_out_steps;
  std::int64_t held_out_epochs = 1;

  ExportOptions exports;
  ServiceOptions services;
  FlagValues recorded_flags;
};

void describe_training_flags(boost::program_options::options_description& all);

[[nodiscard]] std::filesystem::path read_cache_dir(const Flags& flags);

/// --seed must have a value.
[[nodiscard]] TrainingOptions read_training_options(Flags& flags);

} // namespace dt::examples
