#include "examples/training/exports.h"

#include <fmt/format.h>

#include "base/files.h"
#include "dt/rehearsal.h"

namespace dt::examples {

FlagGroup export_flags(FlagGroup group) {
  return group.integer("save_every_n_epochs", {}, "export a single file after every so many epochs")
      .integer("save_n_steps", 0, "export a single file every so many steps; 0 is never")
      .integer("save_starting_step", {}, "the first step that is exported so")
      .text("Session_dir", "DIR", nullptr, "where those files go; by default --output_dir");
}

ExportOptions read_export_options(Flags& flags) {
  ExportOptions options{.first_step = flags.integer_if_set("save_starting_step", 0).value_or(0),
                        .every_steps = flags.integer_if_set("save_n_steps", 0).value_or(0),
                        .every_epochs = flags.integer_if_set("save_every_n_epochs", 1).value_or(0),
                        .folder = flags.path(flags.has("Session_dir") ? "Session_dir" : "output_dir")};
  options.first_step = options.first_step > 0 ? options.first_step : options.every_steps;
  if (options.every_steps == 0) {
    flags.unneeded("save_starting_step", "--save_n_steps is 0");
  }
  if (options.every_steps == 0 && options.every_epochs == 0) {
    flags.unneeded("Session_dir", "nothing is exported without --save_n_steps or --save_every_n_epochs");
  }
  return options;
}

Exports::Exports(Engine& engine, ExportOptions options, std::int64_t steps_per_epoch, Console& console)
    : engine_(engine), options_(std::move(options)), steps_per_epoch_(steps_per_epoch), console_(console) {
  if ((options_.every_steps > 0 || options_.every_epochs > 0) && engine.rank() == 0 && !rehearsing() && !dry_run()) {
    make_writable_folder(options_.folder, "--Session_dir");
  }
}

// Each of these two counts the exports of its kind up to and including the step.
std::int64_t Exports::by_steps(std::int64_t step) const {
  return options_.every_steps == 0 || step < options_.first_step
             ? 0
             : ((step - options_.first_step) / options_.every_steps) + 1;
}

std::int64_t Exports::by_epochs(std::int64_t step) const {
  return options_.every_epochs == 0 ? 0 : step / steps_per_epoch_ / options_.every_epochs;
}

std::int64_t Exports::count_between(std::int64_t done, std::int64_t last) const {
  return last <= done ? 0 : by_steps(last) - by_steps(done) + by_epochs(last) - by_epochs(done);
}

void Exports::after_step(std::int64_t step, const Task& task, OutputFolder& folder) {
  if (by_steps(step) > by_steps(step - 1)) {
    write(fmt::format("_step_{}", step), task, folder);
  }
  if (by_epochs(step) > by_epochs(step - 1)) {
    write(fmt::format("-{:06}", step / steps_per_epoch_), task, folder);
  }
}

void Exports::write(const std::string& ending, const Task& task, OutputFolder& folder) {
  if (engine_.rank() == 0) {
    const std::string run = std::filesystem::weakly_canonical(folder.path()).filename();
    const std::string stem = (options_.name.empty() ? run : options_.name) + ending;
    const std::filesystem::path file = options_.folder / (stem + ".safetensors");
    try {
      folder.make_way(options_.folder, {file.filename(), stem});
      task.export_to(file);
      written_.push_back(file);
      console_.say("Exported " + file.string());
    } catch (const std::runtime_error& error) { // A full disk, for example, should not cost the run.
      console_.say(fmt::format("note: {} could not be exported: {}", file.string(), error.what()));
    }
  }
  engine_.barrier();
}

} // namespace dt::examples
