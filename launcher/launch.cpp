#include "launcher/launch.h"

#include <dt/errors.h>
#include <dt/rehearsal.h>
#include <dt/run.h>

#include <ATen/Parallel.h>
#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <utility>

#include "base/environment.h"
#include "base/process.h"
#include "base/settings.h"
#include "launcher/command_line.h"
#include "launcher/cores.h"
#include "launcher/help.h"
#include "launcher/job.h"
#include "launcher/library_path.h"
#include "launcher/python.h"
#include "launcher/script_card.h"
#include "launcher/script_variables.h"
#include "launcher/supervisor.h"

namespace dt::launcher {
namespace {

using Words = std::vector<std::string>;

// mpirun acts on ":" and "--mca" wherever they stand, in a prompt too. So the ranks that dt_launch starts get this
// word, and then each of the user's behind a prefix.
constexpr std::string_view kRelayed = "--relayed_by_mpirun";
constexpr char kRelayPrefix = '+';
/// Tells those ranks that `--bind-to none` was not the user's choice.
constexpr const char* kUnboundByLauncher = "DT_LAUNCH_BINDS";
/// Tells them that mpirun's own output is a terminal. Theirs always seems to be one.
constexpr const char* kOnTerminal = "DT_LAUNCH_TERMINAL";

/// SIGUSR1 asks a trainer for a checkpoint, and must not end it before it listens. This runs ahead of LibTorch's
/// initialisers, which take most of the time before main().
void ignore_requests_to_save(int /*argc*/, char** /*argv*/, char** /*environment*/) {
  std::signal(SIGUSR1, SIG_IGN);
}
[[gnu::used, gnu::section(".preinit_array")]] constexpr auto kAtFirst = &ignore_requests_to_save;

bool is_relayed(const Words& arguments) {
  return !arguments.empty() && arguments.front() == kRelayed;
}

Words as_typed(Words arguments) {
  if (is_relayed(arguments)) {
    arguments.erase(arguments.begin());
    for (std::string& word : arguments) {
      word.erase(0, 1);
    }
  }
  return arguments;
}

std::string own_path() {
  return std::filesystem::read_symlink("/proc/self/exe");
}

[[noreturn]] void become(const Words& command, const std::string& remedy) {
  throw InputError("cannot run " + command.front() + ": " + replace_process(command) + ". " + remedy);
}

[[noreturn]] void start_ranks(int count, const Words& arguments, const Job& job) {
  Words command{"mpirun", "--allow-run-as-root", "--oversubscribe", "-np", std::to_string(count)};
  if (!job.binding_chosen) {
    // mpirun's binding disregards taskset, and warns in containers. Each rank binds itself.
    command.insert(command.end(), {"--bind-to", "none"});
    ::setenv(kUnboundByLauncher, "1", 1);
  }
  ::setenv(kOnTerminal, ::isatty(STDOUT_FILENO) != 0 ? "1" : "0", 1);
  command.insert(command.end(), {own_path(), std::string(kRelayed)});
  for (const std::string& word : arguments) {
    command.push_back(kRelayPrefix + word);
  }
  bind_to(initial_cpus());
  std::_Exit(supervise(
      [&] { become(command, "--num_processes needs Open MPI's mpirun in PATH; scripts/setup installs it."); }));
}

/// Comes after the last restart of the launcher, which would take a file's values for the user's variables.
void export_settings(const CommandLine& line) {
  for (const Setting& setting : settings()) {
    if (const auto given = line.settings.find(std::string(setting.name)); given != line.settings.end()) {
      ::setenv(setting.variable().c_str(), given->second.c_str(), 1);
    }
  }
  if (line.dry_run) {
    ::setenv("DT_DRY_RUN", "1", 1);
  }
  if (!line.gpu_ids.empty()) {
    ::setenv("CUDA_VISIBLE_DEVICES", line.gpu_ids.c_str(), 1);
  }
}

void check_num_processes(const CommandLine& line, const Job& job) {
  if (job.launched && line.num_processes && job.size && *line.num_processes != *job.size) {
    const std::string asked = "--num_processes is " + std::to_string(*line.num_processes);
    const std::string started = " started " + std::to_string(*job.size) + " ranks. ";
    throw InputError(job.by_slurm ? asked + ", but srun" + started +
                                        "Each task is one rank: leave it out, and give srun --ntasks-per-node the "
                                        "number of GPUs on a machine."
                                  : asked + ", but mpirun" + started + "Under mpirun, leave it out.");
  }
}

/// OpenMP may have pinned threads to the cores that it found, and lets a team that outnumbers them sleep too soon.
bool openmp_minds_moving() {
  return is_set("OMP_PROC_BIND") || is_set("OMP_PLACES") || is_set("GOMP_CPU_AFFINITY") || is_set("KMP_AFFINITY") ||
         std::cmp_greater(at::get_num_threads(), initial_cpus().size());
}

/// Binds this rank and sets its number of threads, for this process and for any program that takes it over.
void settle(const Job& job, const CommandLine& line, const Words& arguments) {
  const Share share = find_share(job);
  // The binding comes first, so that the threads which LibTorch starts inherit it.
  const bool moved =
      (line.built_in == nullptr || share.cpus != initial_cpus()) && bind_to(share.cpus) != initial_cpus();
  if (line.threads || (!is_set("OMP_NUM_THREADS") && !is_set("MKL_NUM_THREADS"))) {
    const int threads = line.threads.value_or(share.threads);
    ::setenv("OMP_NUM_THREADS", std::to_string(threads).c_str(), 1);
    ::unsetenv("MKL_NUM_THREADS"); // LibTorch would prefer it.
    at::set_num_threads(threads);
  }
  if (line.built_in != nullptr && moved && openmp_minds_moving()) {
    // OpenMP looked at the binding when it was loaded, and cannot be told of another. The next start finds this one.
    Words command{own_path()};
    command.insert(command.end(), arguments.begin(), arguments.end());
    become(command, "If it was rebuilt just now, start again.");
  }
}

[[noreturn]] void hand_over(const CommandLine& line, const Job& job) {
  restore_library_path();
  std::signal(SIGUSR1, SIG_DFL); // A shell cannot trap a signal that was ignored when it started.
  Words command = line.python ? prepare_python() : Words();
  command.insert(command.end(), line.command.begin(), line.command.end());
  if (line.python) {
    export_simulated_card(line, job);
    become(command, "Set DT_PYTHON to the interpreter of the script's environment.");
  }
  if (command.front().find('/') == std::string::npos) {
    command.front().insert(0, "./");
  }
  become(command, "Check that it was built for this machine, or its first line if it is a script.");
}

/// The process that is rehearsed for has checked, bound and reported all that there is to.
CommandLine prepare_rehearsal(const Words& arguments, std::span<const Program> programs) {
  CommandLine line = parse_command_line(as_typed(arguments), programs, Job::inherited());
  if (line.built_in == nullptr && !line.help) {
    throw InputError("only a built-in program can be rehearsed. Take DT_REHEARSAL out of the environment.");
  }
  export_settings(line);
  at::set_num_threads(1); // The planner forks, and a team of OpenMP's threads does not survive that.
  return line;
}

/// Does all that comes before MPI starts, and returns only if what is left is this process's to do.
CommandLine prepare(const Words& arguments, std::span<const Program> programs) {
  Job job = Job::from_environment();
  CommandLine line = parse_command_line(as_typed(arguments), programs, job);
  if (line.help) {
    if (job.rank == 0 && line.built_in != nullptr) {
      print_help(std::cout, *line.built_in);
    } else if (job.rank == 0) {
      print_help(std::cout, programs);
    }
    return line;
  }
  check_num_processes(line, job);
  if (is_relayed(arguments)) {
    if (!job.launched) {
      throw InputError("the mpirun in PATH did not tell this process its rank. Put Open MPI's first.");
    }
    job.binding_chosen = job.binding_chosen && !is_set(kUnboundByLauncher);
  } else {
    if (line.dry_run && line.python) {
      prepare_dry_run(line, job);
    }
    if (!job.launched && line.num_processes.value_or(1) > 1) {
      start_ranks(line.num_processes.value_or(1), arguments, job);
    }
  }
  settle(job, line, arguments);
  export_settings(line);
  job.export_for_rehearsal();
  Config::from_environment().validate();
  if (job.rank == 0) {
    for (const std::string& note : line.notes) {
      std::cerr << "note: " + note + "\n";
    }
  }
  if (line.built_in == nullptr) {
    export_script_variables(line, job);
    hand_over(line, job);
  }
  return line;
}

/// Otherwise the first file that is opened would take a closed stream's number, and its messages.
void fill_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(stream, F_GETFD) < 0) {
      ::open("/dev/null", O_RDWR);
    }
  }
}

} // namespace

int launch(int argc, char** argv, std::span<const Program> programs) {
  fill_closed_streams();
  CommandLine line;
  try {
    line = (rehearsing() ? prepare_rehearsal : prepare)(Words(argv + 1, argv + argc), programs);
  } catch (const std::exception&) {
    // Through dt::run, so that the ranks print it once.
    return run([] { throw; });
  }
  // A reader that has gone, or a file past `ulimit -f`, then fails a write and does not end the process.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  use_own_plugins();
  return line.help ? 0 : run([&] { line.built_in->run(line.flags, Config::from_environment()); });
}

} // namespace dt::launcher
