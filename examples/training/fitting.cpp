#include "examples/training/fitting.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/files.h"
#include "base/text.h"
#include "dt/errors.h"
#include "dt/plan.h"
#include "dt/rehearsal.h"
#include "examples/training/held_out.h"
#include "examples/training/look_ahead.h"
#include "examples/training/output_folder.h"
#include "examples/training/recovery.h"
#include "examples/training/validation.h"

namespace dt::examples {
namespace {

/// `plan.json` holds the tradeoff under this name.
constexpr const char* kImagesAtOnce = "pictures_at_once";

constexpr const char* kGenerating = "class images";
constexpr const char* kEncoding = "encoding";
/// Past this, a larger batch no longer hides more of the weights' paging.
constexpr std::int64_t kMostImages = 16;
/// Class images are drawn at least this many at once, where that fits.
constexpr std::int64_t kFewestImages = 4;

std::vector<Tradeoff> list_tradeoffs(std::int64_t images) {
  std::vector<std::int64_t> batches{std::clamp(images, kFewestImages, kMostImages)};
  while (batches.back() > 1) {
    batches.push_back((batches.back() + 1) / 2);
  }
  return {{"encoder_batch", {8, 2, 1}, {kEncoding, kTrainingPhase}},
          {kImagesAtOnce, batches, {kSampling, kHeldOutPhase, kGenerating}},
          {"encode_tile", {0, 512, 256}, {kEncoding, kTrainingPhase}, /*changes_result=*/true},
          {"decode_tile", {0, 512, 256}, {kDecoding, kGenerating}, /*changes_result=*/true}};
}

MemoryChoices fit_of(const Choices& choices) {
  return {.micro_batch = choices.micro_batch,
          .recompute = choices.recompute,
          .images_at_once = choices.tradeoffs.at(kImagesAtOnce),
          .encoder_batch = choices.tradeoffs.at("encoder_batch"),
          .encode_tile = choices.tradeoffs.at("encode_tile"),
          .decode_tile = choices.tradeoffs.at("decode_tile")};
}

/// Adafactor's statistics are left out, since their size depends on the shapes.
std::int64_t checkpoint_bytes_per_weight(const OptimizerOptions& optimizer) {
  if (optimizer.rule == AdamW().rule) {
    return optimizer.state == StateType::Fp32 ? 12 : 6;
  }
  return optimizer.rule == Prodigy::kRule ? 20 : 4;
}

std::string precision_trades(const Engine& engine, const TrainingOptions& options) {
  std::vector<const char*> flags;
  if (engine.dtype() == at::kFloat) {
    flags.push_back("--mixed_precision bf16 (fp16 before Ampere)");
  }
  const bool is_adamw = options.optimizer.rule == AdamW().rule;
  if (is_adamw && options.optimizer.state == StateType::Fp32) {
    flags.push_back("--optimizer_state 8bit");
  }
  if (is_adamw && options.optimizer.state != StateType::EightBitSr && engine.dtype() != at::kHalf) {
    flags.push_back("--optimizer_state 8bit_sr");
  }
  if (options.optimizer.state != StateType::Fp32Sr && engine.dtype() != at::kHalf) {
    flags.push_back("--optimizer Adafactor --optimizer_state fp32_sr");
  }
  flags.push_back("--fp8_base (for a frozen base)");
  return fmt::format("These trade precision for memory: {}. So does a lower --resolution.", fmt::join(flags, ", "));
}

std::string gradient_trade(const Engine& engine, const TrainingOptions& options) {
  const Config& config = engine.config();
  if (config.update_in_backward || engine.world_size() > 1 || engine.dtype() == at::kHalf ||
      options.optimizer.rule == Prodigy::kRule) {
    return "";
  }
  return fmt::format("\nWithout clipping and accumulation no gradients need be kept: pass --update_in_backward{}{}.",
                     options.max_grad_norm ? " --max_grad_norm 0" : "",
                     config.gradient_accumulation_steps > 1 ? " --gradient_accumulation_steps 1" : "");
}

/// The engine would refuse these too, but only once the data has been encoded.
void check_optimizer(const Engine& engine, const TrainingOptions& options) {
  const OptimizerOptions& optimizer = options.optimizer;
  if (engine.dtype() == at::kHalf && optimizer.state == StateType::EightBitSr) {
    throw InputError(
        "--optimizer_state 8bit_sr cannot round fp16 weights. Pass --mixed_precision bf16, or --optimizer_state 8bit.");
  }
  if (engine.dtype() == at::kHalf && optimizer.state == StateType::Fp32Sr) {
    throw InputError(
        "--optimizer_state fp32_sr cannot round fp16 weights. Pass --mixed_precision bf16, or leave it out.");
  }
  if (engine.config().update_in_backward && options.max_grad_norm) {
    throw InputError(
        "--update_in_backward changes weights before the gradient's norm is known, so it cannot clip. Pass "
        "--max_grad_norm 0, or leave it out.");
  }
  if (engine.config().update_in_backward && optimizer.rule == Prodigy::kRule) {
    throw InputError("Prodigy needs all gradients for its step size. Leave --update_in_backward out.");
  }
  if (engine.config().device_update_share > 0 && optimizer.rule != AdamW().rule) {
    throw InputError("--device_update_share divides only AdamW's update. Leave it out for this optimizer.");
  }
}

} // namespace

Tensors largest_example(const std::vector<std::size_t>& classes, const std::function<Tensors(std::size_t)>& example) {
  std::set<std::size_t> seen;
  Tensors largest;
  std::int64_t most = -1;
  for (std::size_t place = 0; place < classes.size(); ++place) {
    if (!seen.insert(classes[place]).second) {
      continue;
    }
    Tensors candidate = example(place);
    std::int64_t elements = 0;
    for (const auto& entry : candidate) {
      elements += entry.second.numel();
    }
    if (elements > most) {
      most = elements;
      largest = std::move(candidate);
    }
  }
  return largest;
}

Fitting::Fitting(Engine& engine, Task& task, const TrainingOptions& options, Console& console,
                 const std::string& earlier_plan)
    : engine_(engine), task_(task), options_(options), console_(console) {
  check_optimizer(engine, options);
  const Plan plan =
      dt::plan(engine, {.batch_size = options.batch_size,
                        .micro_batch = options.micro_batch,
                        .recompute = options.recompute ? std::optional(true) : std::nullopt,
                        .tradeoffs = list_tradeoffs(images_of_one_rank(engine, task, options)),
                        .earlier_plan = earlier_plan,
                        .start = [&](const Choices& choices) { return load(options.optimizer, fit_of(choices)); },
                        .loss =
                            [&](const Choices& choices) {
                              return task.loss(upload(largest_batch(fit_of(choices)), engine.device()), 1);
                            },
                        .finish = [&](const Choices& choices) { try_later_phases(fit_of(choices)); },
                        .look_ahead = [&](const Choices& choices) { return try_look_ahead(fit_of(choices)); }});
  fit_ = fit_of(plan.choices);
  plan_json_ = plan.json;
  trained_elements_ = plan.trained_elements;
  if (engine.local_rank() == 0) {
    make_writable_folder(options.output_dir, "--output_dir");
  }
  if (engine.rank() == 0) {
    write_file(file_for_plan(options.output_dir), plan.json);
  }
  engine.barrier();
  TORCH_CHECK_WITH(OutOfMemoryError, plan.fits != false, plan.summary, "\n", precision_trades(engine, options),
                   gradient_trade(engine, options));
  TORCH_CHECK(plan.fits || !dry_run(), plan.summary);

  console.say(plan.summary);
  for (const auto& [verb, side] :
       {std::pair{"encodes images", fit_.encode_tile}, std::pair{"decodes images", fit_.decode_tile}}) {
    if (side > 0) {
      console.say(
          fmt::format("note: to fit, the VAE {} in tiles of {} pixels, which changes them slightly.", verb, side));
    }
  }
}

void Fitting::check_output_room(std::int64_t checkpoints, std::int64_t exports) const {
  std::error_code error;
  const auto available = static_cast<double>(std::filesystem::space(options_.output_dir, error).available);
  const double least = -engine_.all_reduce({error ? -0x1p62 : -available}, Reduction::Max)[0];
  const auto room = static_cast<std::int64_t>(least);
  const std::int64_t checkpoint = trained_elements_ * checkpoint_bytes_per_weight(options_.optimizer);
  const std::int64_t result = task_.result_bytes(trained_elements_);
  if (((1 + exports) * result) + (checkpoints * checkpoint) <= room) {
    return;
  }
  const std::string facts = fmt::format(
      "{} has {} free. The result{} takes about {}, and each of {} checkpoints {}. Make room, choose another "
      "--output_dir, or keep fewer by --checkpoints_total_limit and --checkpointing_steps.",
      options_.output_dir.string(), format_bytes(room),
      exports > 0 ? fmt::format(", like each of {} exports,", exports) : "", format_bytes(result), checkpoints,
      format_bytes(checkpoint));
  // Only what is sure to fail is refused: ranks may write to disks of their own.
  const std::int64_t surely = result + (checkpoints > 0 ? checkpoint / engine_.world_size() : 0);
  TORCH_CHECK_WITH(OutOfMemoryError, surely <= room || dry_run(), facts);
  console_.say("warning: " + facts);
}

Optimizer Fitting::load(const OptimizerOptions& settings, const MemoryChoices& fit) {
  // A rehearsal does one batch of each, which says nothing of their time.
  enter_phase(engine_, kGenerating, 0);
  task_.generate(fit);
  enter_phase(engine_, kEncoding, 0);
  task_.encode(fit);
  enter_phase(engine_, "loading", 0);
  return task_.start(settings, fit);
}

Tensors Fitting::largest_batch(const MemoryChoices& fit) const {
  const auto example = [&](std::size_t sample) { return task_.example({sample, options_.seed}); };
  Tensors batch = stack(std::vector(fit.micro_batch, largest_example(task_.shape_classes(), example)));
  batch.insert(precomputed_.begin(), precomputed_.end());
  return batch;
}

std::int64_t Fitting::try_look_ahead(const MemoryChoices& fit) {
  if (!task_.precomputes()) {
    return 0;
  }
  const std::int64_t samples = fit.micro_batch * engine_.config().gradient_accumulation_steps;
  const std::int64_t steps = steps_in_window(samples);
  precomputed_ = precompute(engine_, task_, stack(std::vector(steps * samples, task_.cues({0, options_.seed}))));
  for (auto& [name, rows] : precomputed_) {
    rows = rows.narrow(0, 0, fit.micro_batch).clone();
  }
  return steps;
}

void Fitting::try_later_phases(const MemoryChoices& fit) const {
  try_held_out_loss(engine_, task_, fit);
  try_validation(engine_, task_, options_, fit);
}

Optimizer Fitting::start(const OptimizerOptions& settings) {
  Optimizer optimizer = load(settings, fit_);
  if (engine_.device().is_cpu()) {
    return optimizer;
  }
  // Agreement with the simulator proves nothing of a GPU's workspaces, or of what else runs on it.
  console_.say("Trying each phase once.");
  try_later_phases(fit_);
  if (options_.steps != 0 && !engine_.config().update_in_backward) { // Such a backward would be a step.
    enter_phase(engine_, kTrainingPhase);
    try_look_ahead(fit_);
    static_cast<void>(GradientAccumulator(engine_, task_).run({largest_batch(fit_)}, 1, optimizer));
    optimizer.zero_grad();
  }
  return optimizer;
}

} // namespace dt::examples
