#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/program.h"
#include "launcher/job.h"

namespace dt::launcher {

/// What a command line asks for, with what its config files add.
struct CommandLine {
  /// If set, nothing but `built_in` has been read.
  bool help = false;
  bool dry_run = false;
  /// Empty under a launcher that does not tell.
  std::optional<int> num_processes;
  /// For each rank. Empty leaves it to the rank's share of the cores.
  std::optional<int> threads;
  /// A value for CUDA_VISIBLE_DEVICES. Empty leaves that variable alone.
  std::string gpu_ids;
  /// The runtime flags that were given or that a file sets, with values that Config::set takes.
  std::map<std::string, std::string> settings;
  /// Lines for the user, about what was understood in a way that they may not expect.
  std::vector<std::string> notes;

  const Program* built_in = nullptr;
  boost::program_options::variables_map flags;
  /// Without a built-in program: the file to run, and then its arguments.
  std::vector<std::string> command;
  /// Whether `command` is for Python: it then starts with a script, or with -m and a module.
  bool python = false;
};

/// The flags that every program has, as --help shows them.
[[nodiscard]] boost::program_options::options_description describe_launcher_flags();

/// `arguments` lacks the launcher's own name. Throws InputError.
[[nodiscard]] CommandLine parse_command_line(std::span<const std::string> arguments, std::span<const Program> programs,
                                             const Job& job);

} // namespace dt::launcher
