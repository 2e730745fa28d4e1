#include "comm/nccl/probe.h"

#include <fmt/format.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <optional>
#include <system_error>
#include <thread>
#include <vector>

#include "comm/backoff.h"
#include "comm/nccl/locations.h"
#include "comm/nccl/probe_protocol.h"

namespace dt::comm::nccl {
namespace {

using namespace std::chrono_literals;

std::string packet(Packet kind, std::string_view text) {
  return static_cast<char>(kind) + std::string(text);
}

bool is(const std::string& text, Packet kind) {
  return text.starts_with(static_cast<char>(kind));
}

std::vector<char*> pointers(std::vector<std::string>& texts) {
  std::vector<char*> result;
  result.reserve(texts.size() + 1);
  for (std::string& text : texts) {
    result.push_back(text.data());
  }
  result.push_back(nullptr);
  return result;
}

/// A process that is killed with its owner.
class Child {
 public:
  Child(std::vector<std::string> command, std::vector<std::string> environment, std::chrono::milliseconds patience)
      : patience_(patience) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      throw std::system_error(errno, std::generic_category(), "socketpair");
    }
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], kProbeSocket);
    const int error = posix_spawn(&pid_, command.front().c_str(), &actions, nullptr, pointers(command).data(),
                                  pointers(environment).data());
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if (error != 0) {
      close(ends[0]);
      throw std::system_error(error, std::generic_category(), "cannot start " + command.front());
    }
    socket_ = ends[0];
  }

  ~Child() {
    // Where the program reaps children itself, the number may no longer be this one's.
    if (waitpid(pid_, nullptr, WNOHANG) == 0) {
      kill(pid_, SIGKILL);
      // Its device memory comes back when it has gone, but a process inside a stuck driver never goes.
      for (const Backoff backoff; waitpid(pid_, nullptr, WNOHANG) == 0 && backoff.waited() < patience_;) {
        backoff.sleep();
      }
    }
    close(socket_);
  }

  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  void tell(const std::string& text) const { send(socket_, text.data(), text.size(), MSG_NOSIGNAL); }

  /// The next packet if there is one, and an empty one once the child has ended.
  [[nodiscard]] std::optional<std::string> hear() const {
    std::string text(kLongestPacket, '\0');
    const ssize_t length = recv(socket_, text.data(), text.size(), MSG_DONTWAIT);
    if (length < 0 && (errno == EAGAIN || errno == EINTR)) {
      return std::nullopt;
    }
    return text.substr(0, std::max<ssize_t>(length, 0));
  }

 private:
  std::chrono::milliseconds patience_;
  pid_t pid_ = 0;
  int socket_ = -1;
};

std::vector<std::string> child_environment(bool without_peer_access) {
  std::vector<std::string> environment;
  if (without_peer_access) {
    environment.emplace_back("NCCL_P2P_DISABLE=1"); // The first of two wins.
  }
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!std::string_view(*entry).starts_with("LD_LIBRARY_PATH=")) {
      environment.emplace_back(*entry);
    }
  }
  environment.push_back("LD_LIBRARY_PATH=" + child_library_path());
  return environment;
}

} // namespace

ProbeResult probe(World& world, const Platform& platform, c10::Device device, bool without_peer_access) {
  const Timeouts timeouts = platform.timeouts();
  std::string news; // This rank's latest packet.
  std::optional<Child> child;
  try {
    std::vector<std::string> command = platform.probe_command();
    if (command.empty()) {
      throw std::runtime_error("dt_nccl_probe is not beside this program");
    }
    for (const int argument : {world.rank(), world.size(), static_cast<int>(device.index())}) {
      command.push_back(std::to_string(argument));
    }
    child.emplace(std::move(command), child_environment(without_peer_access), timeouts.end);
  } catch (const std::runtime_error& error) {
    news = packet(Packet::Unknown, error.what());
  }

  // The child keeps its own deadlines. This one also allows for loading it, and is for a child stuck inside a call.
  const auto limit = 2 * timeouts.start + timeouts.self_test + timeouts.end;
  bool id_shared = false;
  // The ranks compare notes all along, so that the first failure ends every child's wait.
  for (const Backoff clock;; std::this_thread::sleep_for(10ms)) {
    if (child && news.empty()) {
      // Rank 0's child gives the id only once it has its device. An earlier end says nothing about NCCL.
      const Packet silence = id_shared ? Packet::Fails : Packet::Unknown;
      if (const auto heard = child->hear()) {
        news = heard->empty() ? packet(silence, "the probe's process ended without a word") : *heard;
      } else if (clock.waited() > limit) {
        news = packet(silence, fmt::format("the probe did not answer in {:g} s", limit / 1.0s));
      }
    }
    const std::vector<std::string> all = world.all_gather_text(news);
    for (const auto& [kind, result] :
         {std::pair{Packet::Unknown, ProbeResult::Kind::Unknown}, std::pair{Packet::Fails, ProbeResult::Kind::Fails}}) {
      for (std::size_t rank = 0; rank < all.size(); ++rank) {
        if (is(all[rank], kind)) {
          return {result, fmt::format("rank {}: {}", rank, all[rank].substr(1, all[rank].find('\n') - 1))};
        }
      }
    }
    if (std::ranges::all_of(all, [](const std::string& text) { return is(text, Packet::Works); })) {
      return {ProbeResult::Kind::Works, {}};
    }
    if (is(all.front(), Packet::Id)) {
      id_shared = true;
      if (world.rank() == 0) {
        news.clear();
      } else if (child) {
        child->tell(all.front());
      }
    }
  }
}

} // namespace dt::comm::nccl
