#include "comm/nccl/probe.h"

#include <fmt/format.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <thread>
#include <vector>

#include "base/process.h"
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

/// Starts this rank's child, and returns it with this process's end of its socket.
std::pair<Process, Descriptor> start_child(World& world, const Platform& platform, c10::Device device,
                                           bool without_peer_access) {
  auto [ours, theirs] = socket_pair(SOCK_SEQPACKET);
  Process::Options options{.command = platform.probe_command(),
                           .variables = {{"LD_LIBRARY_PATH", child_library_path()}},
                           .descriptors = {{kProbeSocket, theirs.number()}}};
  if (options.command.empty()) {
    throw std::runtime_error("dt_nccl_probe is not beside this program");
  }
  for (const int argument : {world.rank(), world.size(), static_cast<int>(device.index())}) {
    options.command.push_back(std::to_string(argument));
  }
  if (without_peer_access) {
    options.variables.emplace("NCCL_P2P_DISABLE", "1");
  }
  return {Process(options), std::move(ours)};
}

/// Returns the next packet if there is one, and an empty one once the child has ended.
std::optional<std::string> receive_packet(const Descriptor& socket) {
  std::string text(kLongestPacket, '\0');
  const ssize_t length = recv(socket.number(), text.data(), text.size(), MSG_DONTWAIT);
  if (length < 0 && (errno == EAGAIN || errno == EINTR)) {
    return std::nullopt;
  }
  return text.substr(0, std::max<ssize_t>(length, 0));
}

} // namespace

ProbeResult probe(World& world, const Platform& platform, c10::Device device, bool without_peer_access) {
  const Timeouts timeouts = platform.timeouts();
  std::string news; // It holds this rank's latest packet.
  std::optional<std::pair<Process, Descriptor>> child;
  try {
    child.emplace(start_child(world, platform, device, without_peer_access));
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
      if (const auto heard = receive_packet(child->second)) {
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
        send(child->second.number(), all.front().data(), all.front().size(), MSG_NOSIGNAL);
      }
    }
  }
}

} // namespace dt::comm::nccl
