#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/program.h"
#include "examples/diffusion/task.h"
#include "examples/training/foreign_flags.h"

namespace dt::examples {

/// This says how a program was started.
struct Invocation {
  Flags flags;
  Config config;
  /// This is set if the user named a script.
  std::optional<Script> script;
  /// Collective. A run that brings its own model writes it here, and gives the flags their defaults.
  std::function<void(Flags&, Engine&, Console&)> prepare;
  /// This is what is said after the run, before the path of its images.
  std::string farewell;
};

/// Collective. The context outlives the task. Throws InputError.
using TaskMaker = std::function<std::unique_ptr<Task>(const RunContext& run)>;

/// Holds what one of the built-in programs adds to the start that they share.
struct Trainer {
  std::string name;
  std::string summary;
  /// The program answers to these names too. Its own --help shows the defaults of the first.
  std::vector<Script> scripts;
  boost::program_options::options_description (*describe_flags)();
  /// Says which of other trainers' flags those include.
  ForeignFlags foreign_flags = ForeignFlags::Shared;
  /// Says whose defaults hold if the user named the program, not a script.
  Script (*script_for)(const FamilySpec& family, const Flags& flags);
  /// Reads the program's own flags, and may amend the shared options. It opens no file, and is called twice: a bad flag
  /// should not be found only after a download, but the defaults follow the model.
  TaskMaker (*read)(Flags& flags, DiffusionOptions& shared);
  /// If set, it sees the invocation first, and may change it.
  void (*amend)(Invocation& invocation) = nullptr;
};

/// The program opens the model, makes the engine and the task, and trains, on every rank.
[[nodiscard]] Program make_program(const Trainer& trainer);

} // namespace dt::examples
