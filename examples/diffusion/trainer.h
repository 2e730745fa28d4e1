#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/program.h"
#include "dt/engine.h"
#include "examples/diffusion/options.h"
#include "examples/diffusion/scripts.h"
#include "examples/support/console.h"
#include "examples/training/task.h"

namespace dt::examples {

/// What one of the built-in programs adds to the start that they share.
class Trainer {
 public:
  Trainer() = default;
  virtual ~Trainer() = default;
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;

  /// Whose defaults hold if the user named the program, not a script.
  [[nodiscard]] virtual Script script_for(FamilyKind family, const Flags& flags) const = 0;
  [[nodiscard]] virtual ModelRequest model_request(Flags& flags) const { return read_model_request(flags); }
  /// Reads the program's own flags, and may amend the shared options. It opens no file, and is called twice: a bad flag
  /// should not be found only after a download, but the defaults follow the model.
  virtual void read(Flags& flags, DiffusionOptions& shared) = 0;
  /// Collective. `source` and `shared` outlive the task.
  [[nodiscard]] virtual std::unique_ptr<Task> make_task(const ModelSource& source, const DiffusionOptions& shared,
                                                        Engine& engine, Console& console) const = 0;
};

/// How a program was started.
struct Invocation {
  Flags flags;
  Config config;
  /// If the user named one.
  std::optional<Script> script;
  /// Collective. For a run that brings its own model: writes it, and gives the flags their defaults.
  std::function<void(Flags&, Engine&, Console&)> prepare;
  /// What is said after the run, before the path of its images.
  std::string farewell;
};

/// Runs on every rank: opens the model, makes the engine and the task, and trains.
void run_trainer(Trainer& trainer, Invocation invocation);

/// A program that answers to the names of `scripts` too. Its own --help shows the defaults of the first.
[[nodiscard]] Program make_program(const std::string& name, const std::string& summary,
                                   const std::vector<Script>& scripts,
                                   boost::program_options::options_description (*describe_flags)(),
                                   void (*run)(Invocation));

} // namespace dt::examples
