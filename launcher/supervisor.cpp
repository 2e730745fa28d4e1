#include "launcher/supervisor.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <system_error>
#include <tuple>
#include <vector>

#include "base/process.h"

namespace dt::launcher {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kPollMilliseconds = 250;
/// Tools such as timeout signal a process and then its group, which is one request and not two.
constexpr auto kEcho = 200ms;
/// The usual ones are blocked in mpirun. It dies of this one, or passes it on and cleans up after the ranks that do.
constexpr int kEndsMpirun = SIGALRM;

/// Signals are queued in a pipe, since one may arrive on any thread that a library has started.
std::array<int, 2> signal_pipe{-1, -1};

void queue_signal(int signal) {
  const int saved = errno;
  const auto number = static_cast<unsigned char>(signal);
  std::ignore = ::write(signal_pipe[1], &number, 1);
  errno = saved;
}

/// Returns 0 if no signal comes soon.
int next_signal() {
  pollfd readable{.fd = signal_pipe[0], .events = POLLIN};
  ::poll(&readable, 1, kPollMilliseconds);
  unsigned char number = 0;
  return ::read(signal_pipe[0], &number, 1) == 1 ? number : 0;
}

std::string status_field(const fs::path& process, std::string_view key) {
  std::ifstream status(process / "status");
  for (std::string word; status >> word;) {
    if (word == key && status >> word) {
      return word;
    }
  }
  return {};
}

bool is_in_mask(const fs::path& process, std::string_view key, int signal) {
  return ((std::strtoull(status_field(process, key).c_str(), nullptr, 16) >> (signal - 1)) & 1) != 0;
}

/// mpirun's other children are the agents that reach other machines.
bool is_rank(const fs::path& process) {
  std::ifstream environment(process / "environ");
  for (std::string entry; std::getline(environment, entry, '\0');) {
    if (entry.starts_with("OMPI_COMM_WORLD_RANK=")) {
      return true;
    }
  }
  return false;
}

class Supervisor {
 public:
  explicit Supervisor(Process& mpirun) : mpirun_(mpirun) {}

  int wait() {
    while (!mpirun_.poll()) {
      const int signal = next_signal();
      if (signal == SIGUSR1 || signal == SIGUSR2) {
        pass_on(signal);
      } else if (signal == SIGINT || signal == SIGTERM || signal == SIGHUP) {
        stop(signal);
      } else if (ended_by_ != 0 && !signal_ranks(SIGKILL)) {
        ::kill(mpirun_.id(), kEndsMpirun);
      } else if (const int held = asked_at_ ? 0 : held_by_mpirun(); held != 0) {
        stop(held);
      }
    }
    return ended_by_ != 0 ? Process::kSignalled + ended_by_ : mpirun_.wait();
  }

 private:
  /// mpirun, or a rank that is still the launcher and has no handler yet, might die of the signal. It is dropped then.
  void pass_on(int signal) const {
    const auto is_ready = [&](pid_t rank) {
      const fs::path process = "/proc/" + std::to_string(rank);
      std::error_code ignored;
      return is_in_mask(process, "SigCgt:", signal) || !fs::equivalent(process / "exe", "/proc/self/exe", ignored);
    };
    if (std::ranges::any_of(find_ranks(), is_ready)) {
      ::kill(mpirun_.id(), signal);
    }
  }

  void stop(int signal) {
    if (!asked_at_) {
      asked_at_ = Clock::now();
      if (!signal_ranks(signal)) { // None has started, so there is nothing to save.
        ended_by_ = signal;
      } else if (signal == SIGINT) {
        std::fputs("\nnote: the ranks have been asked to stop. Press Ctrl-C again to end them at once.\n", stderr);
      }
    } else if (signal == SIGINT && Clock::now() > *asked_at_ + kEcho) {
      ended_by_ = signal;
    }
  }

  /// Returns a signal that was sent to mpirun itself and that it cannot see, or 0.
  [[nodiscard]] int held_by_mpirun() const {
    for (const int signal : {SIGTERM, SIGINT}) {
      if (is_in_mask("/proc/" + std::to_string(mpirun_.id()), "ShdPnd:", signal)) {
        return signal;
      }
    }
    return 0;
  }

  [[nodiscard]] std::vector<pid_t> find_ranks() const {
    std::vector<pid_t> ranks;
    std::error_code ignored;
    for (const fs::directory_entry& entry : fs::directory_iterator("/proc", ignored)) {
      const auto process = static_cast<pid_t>(std::strtol(entry.path().filename().c_str(), nullptr, 10));
      if (process > 0 && status_field(entry, "PPid:") == std::to_string(mpirun_.id()) && is_rank(entry)) {
        ranks.push_back(process);
      }
    }
    return ranks;
  }

  /// Each rank leads a process group, which includes what a wrapper script has started. Returns whether there was any.
  [[nodiscard]] bool signal_ranks(int signal) const {
    const std::vector<pid_t> ranks = find_ranks();
    for (const pid_t rank : ranks) {
      ::kill(::getpgid(rank) == rank ? -rank : rank, signal);
    }
    return !ranks.empty();
  }

  Process& mpirun_;
  std::optional<Clock::time_point> asked_at_;
  int ended_by_ = 0; // The job was ended by force for this signal.
};

} // namespace

int supervise(const std::function<void()>& become_mpirun) {
  if (::pipe2(signal_pipe.data(), O_CLOEXEC | O_NONBLOCK) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot start mpirun");
  }
  struct sigaction action{};
  action.sa_handler = queue_signal;
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGCHLD}) {
    ::sigaction(signal, &action, nullptr);
  }
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) { // Under nohup it stays ignored.
    ::sigaction(SIGHUP, &action, nullptr);
  }

  // mpirun stays in the terminal's process group, for its input and for Ctrl-Z, so Ctrl-C and a hang-up reach it too,
  // and it would kill the ranks for either, as for a broken pipe. It keeps the mask that it inherits, and clears it for
  // its ranks.
  sigset_t hidden;
  sigset_t before;
  ::sigemptyset(&hidden);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
    ::sigaddset(&hidden, signal);
  }
  ::pthread_sigmask(SIG_BLOCK, &hidden, &before);
  Process mpirun(become_mpirun, kEndsMpirun);
  std::signal(SIGPIPE, SIG_IGN);
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return Supervisor(mpirun).wait();
}

} // namespace dt::launcher
