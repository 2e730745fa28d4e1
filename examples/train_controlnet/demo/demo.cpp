#include "examples/train_controlnet/demo/demo.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/files.h"
#include "dt/errors.h"
#include "dt/rehearsal.h"
#include "examples/diffusion/models/config_file.h"
#include "examples/train_controlnet/demo/base_files.h"
#include "examples/train_controlnet/demo/shapes.h"

namespace dt::examples::demo {
namespace {

constexpr std::string_view kIntroduction =
    "This is a demo, since no model was named. A ControlNet for a tiny built-in model of the FLUX architecture\n"
    "learns to fill outlines. Nothing is downloaded.";

constexpr std::string_view kRealCommand = R"(That was a demo. To train on a real model, with one rank for each GPU:

  mpirun -np 2 dt_launch train_controlnet --pretrained_model_name_or_path path/to/FLUX.1-dev \
    --jsonl_for_train data.jsonl --output_dir controlnet-model --mixed_precision bf16 --gradient_checkpointing \
    --train_batch_size 1 --gradient_accumulation_steps 4 --learning_rate 1e-5 --max_train_steps 15000 \
    --num_double_layers 4 --num_single_layers 0 --validation_image edges.png --validation_prompt "a red barn"
)";

// A bucket is a small part of the tiny model, so that its weights really come and go.
constexpr std::int64_t kBucketBytes = 512 << 10;
constexpr std::int64_t kSteps = 400;
constexpr std::int64_t kGlobalBatch = 16;

void choose_defaults(Flags& flags, const Engine& engine) {
  const std::int64_t micro_batches = std::int64_t{engine.world_size()} * engine.config().gradient_accumulation_steps;
  const std::map<std::string, std::int64_t> integers = {
      {"seed", 0},
      {"max_sequence_length", 4},
      {"num_double_layers", 2},
      {"num_single_layers", 0},
      {"train_batch_size", std::max<std::int64_t>(kGlobalBatch / micro_batches, 1)},
      {"lr_warmup_steps", flags.given("lr_scheduler") ? 0 : 20},
      {"validation_steps", kSteps / 2},
      {"validation_inference_steps", 8}};
  for (const auto& [name, value] : integers) {
    flags.set_default(name, value);
  }
  if (!flags.given("num_train_epochs")) {
    flags.set_default("max_train_steps", kSteps);
  }
  flags.set_default("resolution", std::to_string(kSide));
  flags.set_default("learning_rate", 3e-3);
  flags.set_default("adam_beta2", 0.95);
  flags.set_default("lr_scheduler", std::string("linear"));
}

/// The default folder is a real run's too, and forgetting to name the model must not cost that run's result.
void protect_real_result(const std::filesystem::path& folder) {
  const auto base = nlohmann::json::parse(base_files().at("transformer/config.json"));
  const char* width = "joint_attention_dim";
  if (is_file(folder / "config.json") && diffusion::read_json_object(folder / "config.json")[width] != base.at(width)) {
    throw InputError(folder.string() +
                     " holds a model that the demo would replace. Give the demo an --output_dir, or name a model to "
                     "train with --pretrained_model_name_or_path.");
  }
}

void prepare(Flags& flags, Engine& engine, Console& console) {
  console.say(kIntroduction);
  if (!flags.given("output_dir")) {
    protect_real_result(flags.path("output_dir"));
  }
  choose_defaults(flags, engine);
  const std::filesystem::path root = flags.path("output_dir") / "demo";
  const Shapes shapes(root / "data");
  flags.set_default("pretrained_model_name_or_path", (root / "base").string());
  flags.set_default("validation_image", shapes.validation_outlines);
  flags.set_default("validation_prompt", shapes.validation_prompts);
  if (!flags.given("train_data_dir") && !flags.given("dataset_name")) {
    flags.set_default("jsonl_for_train", shapes.jsonl.string());
  }

  if (engine.local_rank() == 0 && !rehearsing()) {
    make_writable_folder(flags.path("output_dir"), "--output_dir");
    for (const auto& [name, bytes] : base_files()) {
      write_file(root / "base" / name, bytes);
    }
    shapes.write();
  }
  engine.barrier();
}

} // namespace

void amend(Invocation& invocation) {
  if (!is_wanted(invocation.flags)) {
    return;
  }
  Config& config = invocation.config;
  config.zero_stage = config.zero_stage.value_or(3);
  for (Offload* offload : {&config.offload_optimizer_device, &config.offload_param_device}) {
    *offload = *offload == Offload::Auto ? Offload::Cpu : *offload;
  }
  config.bucket_size = config.bucket_size.value_or(kBucketBytes);
  invocation.script = Script::ControlNetFlux;
  invocation.prepare = prepare;
  invocation.farewell = kRealCommand;
}

} // namespace dt::examples::demo
