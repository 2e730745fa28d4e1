#include "examples/diffusion/trainer.h"

#include <fmt/format.h>

#include <random>
#include <set>

#include "examples/training/kohya_flags.h"
#include "examples/training/loop.h"

namespace dt::examples {
namespace {

namespace po = boost::program_options;

/// Collective. Gives a fresh seed that all ranks share.
std::int64_t random_seed(Engine& engine) {
  const double own = engine.rank() == 0 ? std::random_device()() : 0;
  return static_cast<std::int64_t>(engine.all_reduce({own}, Reduction::Sum)[0]);
}

void try_flags(const Trainer& trainer, Flags flags) {
  flags.set_default("seed", std::int64_t{0});
  DiffusionOptions options = read_diffusion_options(flags);
  trainer.read(flags, options);
}

Config with_nvme_path(Config config, const Flags& flags) {
  if (config.nvme_path.empty() &&
      (config.offload_optimizer_device == Offload::Nvme || config.offload_param_device == Offload::Nvme)) {
    config.nvme_path = flags.path("output_dir") / "nvme";
  }
  return config;
}

/// Says one line for each flag, however many reasons there are.
void say_notes(const Flags& flags, Console& console) {
  std::set<std::string> subjects;
  for (const std::string& note : flags.notes()) {
    if (subjects.insert(note.substr(0, note.find(" has no effect"))).second) {
      console.say("note: " + note);
    }
  }
}

void run_trainer(const Trainer& trainer, Invocation invocation) {
  if (trainer.amend != nullptr) {
    trainer.amend(invocation);
  }
  Flags& flags = invocation.flags;
  answer_kohya_flags(trainer.foreign_flags, flags);
  answer_foreign_flags(flags);
  Script script = invocation.script.value_or(trainer.script_for(families().back(), flags));
  take_defaults(script, flags);

  // The model is fetched before the ranks join, so that none takes another's download for a stall.
  std::optional<ModelSource> source;
  if (!invocation.prepare) {
    try_flags(trainer, flags);
    source.emplace(read_model_request(flags));
    script = invocation.script.value_or(trainer.script_for(source->family(), flags));
    take_defaults(script, flags);
  }

  DiffusionOptions options;
  std::unique_ptr<Task> task; // Its models outlive the engine that manages them.
  Engine engine(with_nvme_path(invocation.config, flags));
  Console console(engine.rank());
  flags.set_default("seed", random_seed(engine));
  if (invocation.prepare) {
    invocation.prepare(flags, engine, console);
    source.emplace(read_model_request(flags));
  } else {
    console.say(fmt::format("The model is {}. Flags that were not given have the defaults of diffusers' {}.",
                            source->family().title, file_name(script)));
  }

  const FamilySpec& family = source->family();
  family.answer_flags(flags);
  Checkpoints checkpoints(engine, flags, console);
  options = read_diffusion_options(flags);
  const TaskMaker make_task = trainer.read(flags, options);
  options.training.services.card.tags.push_back(family.hub_tag);
  options.training.services.card.controlnet_class = family.controlnet.class_name;
  options.training.recorded_flags = flags_to_record(flags);
  say_notes(flags, console);
  console.say(source->prediction_line());

  task = make_task({*source, options, engine, console});
  const auto sheet = train(engine, *task, options.training, checkpoints, console);
  if (!invocation.farewell.empty()) {
    console.say(invocation.farewell);
  }
  if (sheet) {
    console.say("The last validation's images:");
    console.say(std::filesystem::absolute(*sheet).lexically_normal().string());
  }
}

} // namespace

Program make_program(const Trainer& trainer) {
  Program plain{.name = trainer.name, .summary = trainer.summary};
  for (const Script script : trainer.scripts) {
    plain.script_names.push_back(file_name(script));
  }
  const auto variant = [&](Script shown, std::optional<Script> named) {
    Program program = plain;
    program.describe_flags = [=] {
      po::options_description all = trainer.describe_flags();
      show_defaults(shown, all);
      return all;
    };
    program.run = [=](const po::variables_map& values, const Config& config) {
      run_trainer(trainer, {.flags = Flags(values), .config = config, .script = named});
    };
    return program;
  };
  Program program = variant(trainer.scripts.front(), std::nullopt);
  for (const Script script : trainer.scripts) {
    program.as_scripts.push_back(variant(script, script));
  }
  return program;
}

} // namespace dt::examples
