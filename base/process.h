#pragma once

#include <sys/types.h>

#include <csignal>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/descriptor.h"

namespace dt {

/// A child process, which does not outlive this object.
class Process {
 public:
  /// Stands for /dev/null among Options::descriptors.
  static constexpr int kNull = -1;
  /// The status of a process that something else has reaped, as happens when the program ignores SIGCHLD.
  static constexpr int kUnknownStatus = -1;
  /// As in a shell, a process that a signal ended has this status plus the signal's number.
  static constexpr int kSignalled = 128;

  struct Options {
    /// A first word without a slash is looked up in PATH.
    std::vector<std::string> command;
    /// The file to run, if the first word does not name it.
    std::string program;
    /// These add to this process's environment, or replace its values.
    std::map<std::string, std::string> variables;
    /// The child inherits no variable whose "NAME=value" starts with one of these.
    std::vector<std::string> dropped_variables;
    /// Each key is a descriptor of the child, and its value is the descriptor of this process that it copies.
    std::map<int, int> descriptors;
    /// A detached child leads a process group, so Ctrl-C does not reach it and its own children end with it. It
    /// inherits no descriptor above the highest that is listed.
    bool detached = false;
  };

  /// Starts a program. Throws std::system_error if it cannot be started.
  explicit Process(const Options& options);
  /// Forks. The child calls `body`, and exits with status 1 if that returns; an exception unwinds in the child. It is
  /// sent `end_signal` if this process dies first.
  explicit Process(const std::function<void()>& body, int end_signal = SIGKILL);
  Process(Process&& other) noexcept;
  Process& operator=(Process&&) = delete;
  /// Ends the process if it still runs.
  ~Process();

  [[nodiscard]] pid_t id() const { return id_; }
  /// Returns the exit status, or nothing while the process runs.
  std::optional<int> poll();
  int wait();

 private:
  std::optional<int> reap(int flags);

  pid_t id_ = -1;
  int end_signal_ = SIGKILL;
  bool detached_ = false;
  std::optional<int> status_;
};

/// With these variables, a library in a child would take itself for a rank of this job.
[[nodiscard]] std::vector<std::string> mpi_variable_prefixes();

/// Runs a program to its end, and returns its exit status and all that it wrote to its descriptor `stream`.
[[nodiscard]] std::pair<int, std::string> run_and_capture(Process::Options options, int stream);

/// Replaces this process by a program. It returns only on failure, with the cause.
[[nodiscard]] std::string replace_process(std::vector<std::string> command);

/// Makes two connected sockets of a type such as SOCK_STREAM, one for each side. Throws std::system_error.
[[nodiscard]] std::pair<Descriptor, Descriptor> socket_pair(int type);

/// Makes a file in memory, which a child can write to without waiting for a reader. Throws std::system_error.
[[nodiscard]] Descriptor memory_file();

/// Reads from the descriptor's position. An error counts as the end.
[[nodiscard]] std::string read_to_end(const Descriptor& source);

} // namespace dt
