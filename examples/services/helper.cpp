#include "examples/services/helper.h"

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include "base/environment.h"
#include "base/interpreters.h"
#include "base/text.h"
#include "dt/run.h"

namespace dt::examples {
namespace {

using nlohmann::json;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

/// This is enough for the metrics of tens of thousands of steps.
constexpr std::size_t kMostUnsent = 8 << 20;
constexpr int kScriptDescriptor = 3;

/// The client talks on `channel`. It is detached, so that Ctrl-C is the program's to answer.
Process start_client(const char* module, const Descriptor& channel, bool shows_progress) {
  const Descriptor script = memory_file();
  if (write(script.number(), client_script().data(), client_script().size()) != std::ssize(client_script())) {
    throw std::system_error(errno, std::generic_category(), "cannot write its client");
  }
  Process::Options options{.variables = {{"PYTHONSAFEPATH", "1"}},
                           .dropped_variables = mpi_variable_prefixes(),
                           .descriptors = {{STDIN_FILENO, channel.number()},
                                           {STDOUT_FILENO, Process::kNull},
                                           {kScriptDescriptor, script.number()}},
                           .detached = true};
  if (!shows_progress) {
    options.descriptors[STDERR_FILENO] = Process::kNull;
  }
  // The client gets the remaining Pythons as arguments, and moves on to the first that has the package.
  const std::vector<std::string> pythons = interpreters();
  std::string cause;
  for (auto python = pythons.begin(); python != pythons.end(); ++python) {
    options.command = {*python, fmt::format("/proc/self/fd/{}", kScriptDescriptor), module};
    options.command.insert(options.command.end(), python + 1, pythons.end());
    try {
      return Process(options);
    } catch (const std::system_error& error) {
      cause = error.code().message();
    }
  }
  throw ServiceError(
      fmt::format("cannot start {} ({}); set DT_PYTHON to a Python that has {}", pythons.front(), cause, module));
}

/// Returns how much the process has read from files and written to them, where the system tells.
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
  try {
    auto [ours, theirs] = socket_pair(SOCK_STREAM);
    process_.emplace(start_client(module, theirs, shows_progress));
    socket_ = std::move(ours);
  } catch (const std::system_error& error) {
    throw ServiceError("cannot start Python: " + error.code().message());
  }
  send(request);
}

// A client that is hung up on removes its partial downloads and ends. It gets a moment for that.
Helper::~Helper() {
  shutdown(socket_.number(), SHUT_RDWR);
  for (const auto asked = Clock::now(); !process_->poll() && Clock::now() - asked < Seconds(2);) {
    usleep(2000);
  }
  kill(-process_->id(), SIGKILL); // What it started may outlast it.
}

void Helper::send(const json& message) {
  if (unsent_.size() > kMostUnsent) {
    throw ServiceError("its client has stopped taking data");
  }
  unsent_ += message.dump(-1, ' ', false, json::error_handler_t::replace) + '\n';
  flush();
}

void Helper::flush() {
  // A client that has gone is noticed by reading, which also finds its last words.
  if (const ssize_t count = ::send(socket_.number(), unsent_.data(), unsent_.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
      count > 0) {
    unsent_.erase(0, count);
  }
  if (closing_ && unsent_.empty()) {
    shutdown(socket_.number(), SHUT_WR);
  }
}

json Helper::poll() {
  flush();
  while (received_.find('\n') == std::string::npos) {
    std::array<char, 1 << 14> buffer{};
    const ssize_t count = recv(socket_.number(), buffer.data(), buffer.size(), MSG_DONTWAIT);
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
    pollfd events{.fd = socket_.number(), .events = static_cast<short>(unsent_.empty() ? POLLIN : POLLIN | POLLOUT)};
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
    if (const std::optional<std::int64_t> now = bytes_moved(process_->id());
        now && *now - std::exchange(before, *now) < kLeastProgress) {
      throw ServiceError(fmt::format("the transfer stood still for {:.0f} seconds", limit.count()));
    }
  }
}

} // namespace dt::examples
