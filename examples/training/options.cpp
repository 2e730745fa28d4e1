#include "examples/training/options.h"

#include <ATen/Parallel.h>

#include <algorithm>

#include "examples/training/checkpoints.h"
#include "examples/training/optimizer_flags.h"

namespace dt::examples {
namespace {

LrSchedule read_schedule(Flags& flags) {
  using enum LrSchedule::Shape;
  const LrSchedule schedule{
      .shape = flags.choice<LrSchedule::Shape>("lr_scheduler", {{"constant", Constant},
                                                                {"constant_with_warmup", ConstantWithWarmup},
                                                                {"linear", Linear},
                                                                {"cosine", Cosine},
                                                                {"cosine_with_restarts", CosineWithRestarts},
                                                                {"polynomial", Polynomial}}),
      .warmup_steps = flags.integer("lr_warmup_steps", 0),
      .cycles = flags.integer("lr_num_cycles", 1),
      .power = flags.number("lr_power", 0)};
  if (schedule.shape == Constant && schedule.warmup_steps > 0) {
    flags.unneeded("lr_warmup_steps", "--lr_scheduler constant has no warmup; constant_with_warmup has");
  }
  if (schedule.shape != CosineWithRestarts) {
    flags.unneeded("lr_num_cycles", "only --lr_scheduler cosine_with_restarts reads it");
  }
  if (schedule.shape != Polynomial) {
    flags.unneeded("lr_power", "only --lr_scheduler polynomial reads it");
  } else if (flags.number("learning_rate") <= LrSchedule::kPolynomialFloor) {
    Flags::refuse("learning_rate", "must be above 1e-7, where --lr_scheduler polynomial ends.");
  }
  return schedule;
}

} // namespace

void describe_training_flags(boost::program_options::options_description& all) {
  FlagGroup("Training")
      .integer("train_batch_size", 4, "samples for each rank and micro-batch")
      .integer("micro_batch_size", {}, "samples that a rank computes at once; fixes what the planner would choose")
      .integer("max_train_steps", {}, "optimizer steps; 0 saves and validates without training")
      .integer("num_train_epochs", 1, "passes over the data, unless --max_train_steps is given")
      .integer("seed", {}, "of the samples' order, the noise and validation; chosen and printed if not given")
      .toggle("allow_tf32", "let fp32 matrix products use TF32 on CUDA")
      .text("cache_dir", "DIR", nullptr,
            "for encoded images and captions, by default <output_dir>/cache, and for downloads")
      .integer("dataloader_num_workers", 0, "threads that read ahead on each rank; 0 chooses")
      .add_to(all);
  FlagGroup("Optimizer")
      .text("optimizer", "NAME", "AdamW", "AdamW, Adafactor or Prodigy")
      .toggle("use_adafactor", "the same as --optimizer Adafactor")
      .number("learning_rate", 5e-6, "the peak learning rate")
      .toggle("scale_lr", "multiply it by ranks x batch size x accumulation steps")
      .text("lr_scheduler", "NAME", "constant",
            "constant, constant_with_warmup, linear, cosine, cosine_with_restarts or polynomial")
      .integer("lr_warmup_steps", 500, "steps over which the rate rises from 0")
      .integer("lr_num_cycles", 1, "cycles of cosine_with_restarts")
      .number("lr_power", 1, "the exponent of polynomial")
      .number("adam_beta1", 0.9, "the decay of the first moment, in AdamW and Prodigy")
      .number("adam_beta2", 0.999, "their decay of the second moment")
      .number("adam_epsilon", 1e-8, "their epsilon")
      .number("adam_weight_decay", 1e-2, "the weight decay of any optimizer")
      .number("max_grad_norm", 1, "clip the gradient to this norm; 0 turns clipping off")
      .text("optimizer_state", "TYPE", "fp32",
            "how state is stored: fp32; for AdamW 8bit or 8bit_sr; for Adafactor fp32_sr")
      .toggle("use_8bit_adam", "the same as --optimizer_state 8bit")
      .number("prodigy_beta3", {}, "the decay of Prodigy's estimate; with no value, the root of --adam_beta2")
      .text("prodigy_decouple", "BOOL", "True", "Prodigy decays weights as AdamW does, not through the gradient")
      .text("prodigy_use_bias_correction", "BOOL", "True", "Prodigy corrects the bias of its moments")
      .text("prodigy_safeguard_warmup", "BOOL", "True", "a warmup does not inflate Prodigy's estimate")
      .add_to(all);
  describe_checkpoint_flags(all);
  describe_service_flags(all);
}

std::filesystem::path read_cache_dir(const Flags& flags) {
  return flags.has("cache_dir") ? flags.path("cache_dir") : flags.path("output_dir") / "cache";
}

TrainingOptions read_training_options(Flags& flags) {
  TrainingOptions options{
      .output_dir = flags.path("output_dir"),
      .cache_dir = read_cache_dir(flags),
      .seed = static_cast<std::uint64_t>(flags.integer("seed", 0, std::numeric_limits<std::int64_t>::max())),
      .batch_size = flags.integer("train_batch_size", 1),
      .epochs = flags.integer("num_train_epochs", 0),
      .loader_threads = static_cast<int>(flags.integer("dataloader_num_workers", 0, 256)),
      .allow_tf32 = flags.given("allow_tf32"),
      .recompute = flags.given("gradient_checkpointing"),
      .optimizer = read_optimizer(flags),
      .scale_lr = flags.given("scale_lr"),
      .schedule = read_schedule(flags),
      .schedule_name = flags.text("lr_scheduler"),
      .validation_steps = flags.integer("validation_steps", 1),
      .images_per_prompt = flags.integer("num_validation_images", 1),
      .held_out_steps = flags.integer_if_set("validate_every_n_steps", 1),
      .held_out_epochs = flags.integer("validate_every_n_epochs", 1),
      .exports = read_export_options(flags)};
  if (options.held_out_steps) {
    flags.unneeded("validate_every_n_epochs", "--validate_every_n_steps decides");
  }
  if (flags.has("max_train_steps")) {
    options.steps = flags.integer("max_train_steps", 0);
    flags.unneeded("num_train_epochs", "--max_train_steps decides the length");
  }
  if (options.loader_threads == 0) {
    options.loader_threads = std::min(at::get_num_threads(), 8);
  }
  if (flags.number("max_grad_norm", 0) > 0) {
    options.max_grad_norm = flags.number("max_grad_norm");
  }
  options.micro_batch = flags.integer_if_set("micro_batch_size", 1);
  if (flags.given("validation_steps") && flags.given("validation_epochs")) {
    Flags::refuse("validation_steps", "and --validation_epochs both say when to validate. Leave one out.");
  }
  if (flags.has("validation_epochs") && !flags.given("validation_steps")) {
    options.validation_epochs = flags.integer("validation_epochs", 1);
  }
  options.services = read_service_options(flags);
  options.services.settings = flags.settings();
  return options;
}

} // namespace dt::examples
