#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/program.h"
#include "launcher/job.h"

namespace dt::launcher {

/// This is what a command line asks for, with what its config files add.
struct CommandLine {
  /// If set, nothing but `built_in` has been read.
  bool help = false;
  bool dry_run = false;
  std::optional<int> dry_run_steps;
  /// It is empty under an MPI launcher that does not tell the number of ranks.
  std::optional<int> num_processes;
  /// Each rank runs this many threads. Without a value, its share of the cores decides.
  std::optional<int> threads;
  /// This becomes CUDA_VISIBLE_DEVICES, unless it is empty.
  std::string gpu_ids;
  /// These are the runtime flags that were given or that a file sets, with values that Config::set takes.
  std::map<std::string, std::string> settings;
  /// These lines tell the user what was understood in a way that they may not expect.
  std::vector<std::string> notes;

  const Program* built_in = nullptr;
  boost::program_options::variables_map flags;
  /// Without a built-in program, this is the file to run, and then its arguments.
  std::vector<std::string> command;
  /// If it is set, `command` is for Python, and starts with a script, or with -m and a module.
  bool python = false;
};

/// Describes the flags that every program has, as --help shows them.
[[nodiscard]] boost::program_options::options_description describe_launcher_flags();

/// `arguments` lacks the launcher's own name. Throws InputError.
[[nodiscard]] CommandLine parse_command_line(std::span<const std::string> arguments, std::span<const Program> programs,
                                             const Job& job);

} // namespace dt::launcher
