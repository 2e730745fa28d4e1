#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "comm/nccl/link.h"
#include "comm/nccl/probe.h"
#include "comm/nccl/probe_protocol.h"

namespace dt::comm::nccl {
namespace {

void tell(Packet kind, std::string_view text) {
  const std::string packet = static_cast<char>(kind) + std::string(text.substr(0, kLongestPacket - 1));
  send(kProbeSocket, packet.data(), packet.size(), MSG_NOSIGNAL);
}

/// Ends the process if the parent has gone.
std::string hear() {
  std::string packet(kLongestPacket, '\0');
  const ssize_t length = TEMP_FAILURE_RETRY(recv(kProbeSocket, packet.data(), packet.size(), 0));
  if (length <= 0) {
    std::_Exit(1);
  }
  return packet.substr(0, length);
}

} // namespace

void probe_main(const std::shared_ptr<const Platform>& platform, std::span<char* const> arguments) {
  if (arguments.size() != 3) {
    std::fputs("dt starts this program itself, to find out whether NCCL works. See docs/gpu.md.\n", stderr);
    std::_Exit(2);
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL); // A stuck kernel must not outlive a job that is killed.
  Packet failure = Packet::Unknown;
  try {
    const Link::Place place{
        .rank = std::stoi(arguments[0]),
        .size = std::stoi(arguments[1]),
        .device = {platform->device_type(), static_cast<c10::DeviceIndex>(std::stoi(arguments[2]))}};
    const c10::DeviceGuard guard(place.device);
    std::ignore = at::zeros({1}, place.device).cpu();

    failure = Packet::Fails;
    UniqueId id{};
    if (place.rank == 0) {
      id = make_unique_id();
      tell(Packet::Id, {reinterpret_cast<const char*>(id.data()), id.size()});
    } else {
      hear().copy(reinterpret_cast<char*>(id.data()), id.size(), 1);
    }
    Link link(platform, place, id, [] { return false; });
    for (const std::int64_t slice_bytes : {1 << 10, 1 << 22}) { // NCCL picks its protocol by size.
      link.self_test(slice_bytes);
    }
    tell(Packet::Works, {});
    hear();
  } catch (const c10::Error& error) {
    tell(failure, error.what_without_backtrace());
  } catch (const std::exception& error) {
    tell(failure, error.what());
  }
  std::_Exit(1); // Destructors could wait for the device.
}

} // namespace dt::comm::nccl
