#include "examples/services/helper.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include "base/interpreters.h"
#include "base/posix.h"
#include "base/shell.h"
#include "base/text.h"
#include "dt/run.h"

namespace dt::examples {
namespace {

using nlohmann::json;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// Tens of thousands of steps.
constexpr std::size_t kMostUnsent = 8 << 20;
constexpr int kScriptDescriptor = 3;

[[noreturn]] void fail(const std::string& action, int code) {
  throw ServiceError(fmt::format("cannot {}: {}", action, std::generic_category().message(code)));
}

/// Moves a descriptor to a number above those that the child's are moved to, so that no move overwrites another.
Descriptor moved_up(int opened) {
  const Descriptor original(opened);
  const int number = opened < 0 ? opened : fcntl(opened, F_DUPFD_CLOEXEC, kScriptDescriptor + 1);
  if (number < 0) {
    fail("start Python", errno);
  }
  return Descriptor(number);
}

/// With MPI's variables, a library in the child would take itself for a rank of this job.
std::vector<std::string> environment() {
  std::vector<std::string> entries = {"PYTHONSAFEPATH=1"};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (std::ranges::none_of(std::array{"OMPI_", "PMIX_", "PMI_", "OPAL_", "ORTE_", "PRTE_"},
                             [&](const char* start) { return text.starts_with(start); })) {
      entries.emplace_back(text);
    }
  }
  return entries;
}

/// The child leads a process group, so that Ctrl-C is the program's to answer and one signal ends all that it started.
pid_t start(const char* module, int channel, int script, bool shows_progress) {
  std::vector<std::string> variables = environment();
  std::vector<std::string> pythons = interpreters(); // The first that has the package is used.
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, channel, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, script, kScriptDescriptor);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  if (!shows_progress) {
    posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  }
#if __GLIBC_PREREQ(2, 34)
  posix_spawn_file_actions_addclosefrom_np(&files, kScriptDescriptor + 1);
#endif
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  // Outside the terminal's own group, writing to it could otherwise stop the process.
  sigset_t blocked;
  sigemptyset(&blocked);
  sigaddset(&blocked, SIGTTOU);
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);

  pid_t process = -1;
  int code = ENOENT;
  for (auto python = pythons.begin(); python != pythons.end() && code != 0; ++python) {
    std::vector<std::string> words = {*python, fmt::format("/proc/self/fd/{}", kScriptDescriptor), module};
    words.insert(words.end(), python + 1, pythons.end());
    code = posix_spawnp(&process, python->c_str(), &files, &attributes, pointers_to(words).data(),
                        pointers_to(variables).data());
  }
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (code != 0) {
    throw ServiceError(fmt::format("cannot start {} ({}); set DT_PYTHON to a Python that has {}", pythons.front(),
                                   std::generic_category().message(code), module));
  }
  return process;
}

/// How much the process has read from files and written to them, where the system tells.
std::optional<std::int64_t> bytes_moved(pid_t process) {
  std::ifstream counts(fmt::format("/proc/{}/io", process));
  std::string label;
  std::int64_t read = 0;
  std::int64_t written = 0;
  // A sandbox may give zeros, which cannot be true of an interpreter that has started.
  return counts >> label >> read >> label >> written && read > 0 ? std::optional(read + written) : std::nullopt;
}

} // namespace

Seconds service_timeout() {
  const double seconds = std::strtod(environment_variable("DT_SERVICE_TIMEOUT").c_str(), nullptr);
  return Seconds(seconds > 0 ? seconds : 60);
}

bool hub_is_offline() {
  const std::string value = environment_variable("HF_HUB_OFFLINE");
  const std::string word = lower_case(value.empty() ? environment_variable("TRANSFORMERS_OFFLINE") : value);
  return word == "1" || word == "on" || word == "yes" || word == "true";
}

Helper::Helper(const char* module, const json& request, bool shows_progress) {
  send(request);
  const Descriptor script = moved_up(memfd_create("client.py", MFD_CLOEXEC));
  const std::string_view text = client_script();
  std::array<int, 2> ends{};
  if (write(script.number(), text.data(), text.size()) != std::ssize(text) ||
      socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail("start Python", errno);
  }
  Descriptor ours = moved_up(ends[0]);
  const Descriptor theirs = moved_up(ends[1]);
  process_ = start(module, theirs.number(), script.number(), shows_progress);
  socket_ = ours.release();
  flush();
}

Helper::~Helper() {
  kill(-process_, SIGKILL);
  while (waitpid(process_, nullptr, 0) < 0 && errno == EINTR) {
  }
  close(socket_);
}

void Helper::send(const json& message) {
  if (unsent_.size() > kMostUnsent) {
    throw ServiceError("its client has stopped taking data");
  }
  unsent_ += message.dump(-1, ' ', false, json::error_handler_t::replace) + '\n';
  if (socket_ >= 0) {
    flush();
  }
}

void Helper::flush() {
  // A client that has gone is noticed by reading, which also finds its last words.
  if (const ssize_t count = ::send(socket_, unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL); count > 0) {
    unsent_.erase(0, count);
  }
  if (closing_ && unsent_.empty()) {
    shutdown(socket_, SHUT_WR);
  }
}

json Helper::poll() {
  flush();
  while (received_.find('\n') == std::string::npos) {
    std::array<char, 1 << 14> buffer{};
    const ssize_t count = recv(socket_, buffer.data(), buffer.size(), MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) {
      return nullptr;
    }
    if (count <= 0) {
      throw ServiceError("its client ended without an answer");
    }
    received_.append(buffer.data(), count);
  }
  const std::size_t end = received_.find('\n');
  json reply = json::parse(received_.substr(0, end), nullptr, /*allow_exceptions=*/false);
  received_.erase(0, end + 1);
  if (!reply.is_object() || reply.contains("error")) {
    throw ServiceError(reply.is_object() ? printable(reply.value("error", "")) : "its client's answer makes no sense");
  }
  return reply;
}

json Helper::poll_for(Seconds limit) {
  const auto started = Clock::now();
  json reply = poll();
  while (reply.is_null() && Clock::now() - started < limit) {
    pollfd events{.fd = socket_, .events = static_cast<short>(unsent_.empty() ? POLLIN : POLLIN | POLLOUT)};
    ::poll(&events, 1, 100);
    report_progress(); // The limits here decide whether the client has stalled.
    reply = poll();
  }
  return reply;
}

json Helper::wait(Seconds limit) {
  json reply = poll_for(limit);
  if (reply.is_null()) {
    throw ServiceError(fmt::format("no answer came in {:.0f} seconds", std::max(limit, Seconds(1)).count()));
  }
  return reply;
}

json Helper::wait_for_transfer() {
  // The client reads far ahead of a slow link, and writes a little for its logs even when it is stuck.
  const Seconds limit = 30 * service_timeout();
  constexpr std::int64_t kLeastProgress = 4 << 20;
  for (std::int64_t before = 0;;) {
    if (json reply = poll_for(limit); !reply.is_null()) {
      return reply;
    }
    if (const std::optional<std::int64_t> now = bytes_moved(process_);
        now && *now - std::exchange(before, *now) < kLeastProgress) {
      throw ServiceError(fmt::format("the transfer stood still for {:.0f} seconds", limit.count()));
    }
  }
}

} // namespace dt::examples
