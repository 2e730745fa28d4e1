#include "base/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <string_view>
#include <system_error>
#include <thread>

namespace dt {
namespace {

int checked(int result, const char* call) {
  if (result < 0) {
    throw std::system_error(errno, std::generic_category(), call);
  }
  return result;
}

/// The result is valid while `texts` is unchanged.
std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1);
  std::ranges::transform(texts, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

std::vector<std::string> environment_for(const Process::Options& options) {
  std::vector<std::string> entries;
  std::vector<std::string> dropped = options.dropped_variables;
  for (const auto& [name, value] : options.variables) {
    entries.push_back(dropped.emplace_back(name + '=') + value);
  }
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (std::ranges::none_of(dropped, [&](const std::string& start) { return text.starts_with(start); })) {
      entries.emplace_back(text);
    }
  }
  return entries;
}

} // namespace

Process::Process(const Options& options) : detached_(options.detached) {
  // Each source is first copied above all targets, so that no move in the child overwrites another's source.
  const int first_free = std::max(options.descriptors.empty() ? 0 : options.descriptors.rbegin()->first, 2) + 1;
  std::map<int, Descriptor> sources;
  for (const auto& [target, source] : options.descriptors) {
    const Descriptor null(source == kNull ? ::open("/dev/null", O_RDWR | O_CLOEXEC) : -1);
    sources[target] =
        Descriptor(checked(::fcntl(source == kNull ? null.number() : source, F_DUPFD_CLOEXEC, first_free), "fcntl"));
  }
  std::vector<std::string> words = options.command;
  std::vector<std::string> environment = environment_for(options);
  const std::string& program = options.program.empty() ? words.at(0) : options.program;

  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  for (const auto& [target, source] : sources) {
    ::posix_spawn_file_actions_adddup2(&actions, source.number(), target);
  }
  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  if (detached_) {
#if __GLIBC_PREREQ(2, 34)
    ::posix_spawn_file_actions_addclosefrom_np(&actions, first_free);
#endif
    // Outside the terminal's own group, writing to the terminal could otherwise stop the process.
    sigset_t blocked;
    ::sigemptyset(&blocked);
    ::sigaddset(&blocked, SIGTTOU);
    ::sigaddset(&blocked, SIGUSR1); // Slurm may send a request to save to every process of a job.
    ::posix_spawnattr_setsigmask(&attributes, &blocked);
    ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
  }
  const int error = ::posix_spawnp(&id_, program.c_str(), &actions, &attributes, pointers_to(words).data(),
                                   pointers_to(environment).data());
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    throw std::system_error(error, std::generic_category(), "cannot start " + program);
  }
}

Process::Process(const std::function<void()>& body, int end_signal) : end_signal_(end_signal) {
  const pid_t parent = ::getpid();
  id_ = checked(::fork(), "fork");
  if (id_ == 0) {
    ::prctl(PR_SET_PDEATHSIG, end_signal);
    if (::getppid() == parent) { // The parent may have died before the request above.
      body();
    }
    ::_exit(1);
  }
}

Process::Process(Process&& other) noexcept
    : id_(other.id_),
      end_signal_(other.end_signal_),
      detached_(other.detached_),
      status_(std::exchange(other.status_, kUnknownStatus)) {}

Process::~Process() {
  // Once a process has been reaped, its number may be another's. A group may have members after its leader has ended.
  if (detached_ ? status_.has_value() : poll().has_value()) {
    return;
  }
  ::kill(detached_ ? -id_ : id_, end_signal_);
  // Its memory comes back when it has gone, but a process inside a stuck driver never goes.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  while (!poll() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

std::optional<int> Process::poll() {
  return reap(WNOHANG);
}

int Process::wait() {
  return reap(0).value_or(kUnknownStatus);
}

std::optional<int> Process::reap(int flags) {
  int code = 0;
  const auto reaped = status_ ? 0 : TEMP_FAILURE_RETRY(::waitpid(id_, &code, flags));
  if (reaped < 0) {
    status_ = kUnknownStatus;
  } else if (reaped > 0) {
    status_ = WIFEXITED(code) ? WEXITSTATUS(code) : kSignalled + WTERMSIG(code);
  }
  return status_;
}

std::vector<std::string> mpi_variable_prefixes() {
  return {"OMPI_", "PMIX_", "PMI_", "OPAL_", "ORTE_", "PRTE_"};
}

std::pair<int, std::string> run_and_capture(Process::Options options, int stream) {
  std::array<int, 2> ends{};
  checked(::pipe2(ends.data(), O_CLOEXEC), "pipe2");
  const Descriptor reading(ends[0]);
  Descriptor writing(ends[1]);
  options.descriptors[stream] = writing.number();
  Process process(options);
  writing = Descriptor(); // The pipe ends only when no copy of its writing end is open.
  std::string output = read_to_end(reading);
  return {process.wait(), std::move(output)};
}

std::string replace_process(std::vector<std::string> command) {
  const std::vector<char*> words = pointers_to(command);
  ::execvp(command.at(0).c_str(), words.data());
  return std::generic_category().message(errno);
}

std::pair<Descriptor, Descriptor> socket_pair(int type) {
  std::array<int, 2> ends{};
  checked(::socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends.data()), "socketpair");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

Descriptor memory_file() {
  return Descriptor(checked(::memfd_create("dt", MFD_CLOEXEC), "memfd_create"));
}

std::string read_to_end(const Descriptor& source) {
  std::string text;
  std::array<char, 4096> piece{};
  for (ssize_t count = 0; (count = TEMP_FAILURE_RETRY(::read(source.number(), piece.data(), piece.size()))) > 0;) {
    text.append(piece.data(), count);
  }
  return text;
}

} // namespace dt
