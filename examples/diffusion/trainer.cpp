#include "examples/diffusion/trainer.h"

#include <fmt/format.h>

#include <array>
#include <random>
#include <set>

#include "examples/training/foreign_flags.h"
#include "examples/training/loop.h"

namespace dt::examples {
namespace {

namespace po = boost::program_options;

struct FamilyName {
  const char* title;
  /// On the Hub.
  const char* tag;
};

FamilyName name_of(FamilyKind family) {
  constexpr auto kNames = std::to_array<FamilyName>({{"Stable Diffusion 1", "stable-diffusion"},
                                                     {"Stable Diffusion 2", "stable-diffusion"},
                                                     {"SDXL", "stable-diffusion-xl"},
                                                     {"FLUX", "flux"}});
  return kNames.at(static_cast<std::size_t>(family));
}

/// Collective. A fresh seed that all ranks share.
std::int64_t random_seed(Engine& engine) {
  const double own = engine.rank() == 0 ? std::random_device()() : 0;
  return static_cast<std::int64_t>(engine.all_reduce({own}, Reduction::Sum)[0]);
}

DiffusionOptions read_options(Trainer& trainer, Flags& flags) {
  DiffusionOptions options = read_diffusion_options(flags);
  trainer.read(flags, options);
  return options;
}

void try_flags(Trainer& trainer, Flags flags) {
  flags.set_default("seed", std::int64_t{0});
  (void)read_options(trainer, flags);
}

Config with_nvme_path(Config config, const Flags& flags) {
  if (config.nvme_path.empty() &&
      (config.offload_optimizer_device == Offload::Nvme || config.offload_param_device == Offload::Nvme)) {
    config.nvme_path = flags.path("output_dir") / "nvme";
  }
  return config;
}

/// One line for each flag, however many reasons there are.
void say_notes(const Flags& flags, Console& console) {
  std::set<std::string> subjects;
  for (const std::string& note : flags.notes()) {
    if (subjects.insert(note.substr(0, note.find(" has no effect"))).second) {
      console.say("note: " + note);
    }
  }
}

} // namespace

void run_trainer(Trainer& trainer, Invocation invocation) {
  Flags& flags = invocation.flags;
  answer_foreign_flags(flags);
  Script script = invocation.script.value_or(trainer.script_for(FamilyKind::Sd1, flags));
  take_defaults(script, flags);

  // Before the ranks join, so that none takes another's download for a stall.
  std::optional<ModelSource> source;
  if (!invocation.prepare) {
    try_flags(trainer, flags);
    source.emplace(trainer.model_request(flags));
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
    source.emplace(trainer.model_request(flags));
  } else {
    console.say(fmt::format("The model is {}. Flags that were not given have the defaults of diffusers' {}.",
                            name_of(source->family()).title, file_name(script)));
  }

  answer_for_family(source->family(), flags);
  Checkpoints checkpoints(engine, flags, console);
  options = read_options(trainer, flags);
  options.training.services.card.tags.emplace_back(name_of(source->family()).tag);
  say_notes(flags, console);

  task = trainer.make_task(*source, options, engine, console);
  const auto sheet = train(engine, *task, options.training, checkpoints, console);
  if (!invocation.farewell.empty()) {
    console.say(invocation.farewell);
  }
  if (sheet) {
    console.say("The last validation's images:");
    console.say(std::filesystem::absolute(*sheet).lexically_normal().string());
  }
}

Program make_program(const std::string& name, const std::string& summary, const std::vector<Script>& scripts,
                     po::options_description (*describe_flags)(), void (*run)(Invocation)) {
  Program plain{.name = name, .summary = summary};
  for (const Script script : scripts) {
    plain.script_names.push_back(file_name(script));
  }
  const auto variant = [&](Script shown, std::optional<Script> named) {
    Program program = plain;
    program.describe_flags = [=] {
      po::options_description all = describe_flags();
      show_defaults(shown, all);
      return all;
    };
    program.run = [=](const po::variables_map& values, const Config& config) {
      run({.flags = Flags(values), .config = config, .script = named});
    };
    return program;
  };
  Program program = variant(scripts.front(), std::nullopt);
  for (const Script script : scripts) {
    program.as_scripts.push_back(variant(script, script));
  }
  return program;
}

} // namespace dt::examples
