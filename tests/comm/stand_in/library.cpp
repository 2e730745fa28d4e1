#include "tests/comm/stand_in/library.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string_view>
#include <utility>

#include "simulator/machine.h"
#include "tests/comm/stand_in/peer.h"

namespace dt::nccl_stand_in {
namespace {

/// NCCL's functions take no context, so what they share is global.
struct Library {
  std::mutex mutex;
  Wire* wire = nullptr;
  int card = 0;
  Fault fault = Fault::None;
  std::optional<bool> peer_access_disabled; // Read once.
  std::int64_t ids_made = 0;
  std::map<ncclComm_t, std::unique_ptr<Peer>> peers;
  Counts counts;
};

Library& library() {
  static Library instance;
  return instance;
}

struct Thread {
  std::string last_error;
  int group_depth = 0;
  ncclComm_t group_communicator = nullptr;
  std::vector<Operation> group;
};

Thread& thread() {
  thread_local Thread instance;
  return instance;
}

/// Every function of the library.
template <class Body>
ncclResult_t call(Body body) {
  const std::scoped_lock lock(library().mutex);
  try {
    if (library().wire == nullptr) {
      throw Refusal(ncclInvalidUsage, "nccl_stand_in::install() has not been called");
    }
    if (!library().peer_access_disabled) {
      const char* value = std::getenv("NCCL_P2P_DISABLE");
      library().peer_access_disabled = value != nullptr && std::string_view(value) == "1";
    }
    return body();
  } catch (const Refusal& refusal) {
    thread().last_error = refusal.what();
    return refusal.result;
  }
}

Peer& peer_of(ncclComm_t communicator) {
  const auto found = library().peers.find(communicator);
  if (found == library().peers.end()) {
    throw Refusal(ncclInvalidArgument, "not a live communicator");
  }
  return *found->second;
}

ncclResult_t launch_group() {
  std::vector<Operation> operations = std::exchange(thread().group, {});
  if (operations.empty()) {
    return ncclSuccess;
  }
  ++library().counts.launches;
  peer_of(thread().group_communicator).launch(std::move(operations));
  return ncclInProgress;
}

ncclResult_t issue(ncclComm_t communicator, const Operation& operation) {
  return call([&] {
    peer_of(communicator).validate(operation);
    if (!thread().group.empty() && thread().group_communicator != communicator) {
      throw Refusal(ncclInvalidUsage, "the stand-in takes one communicator in a group");
    }
    thread().group_communicator = communicator;
    thread().group.push_back(operation);
    return thread().group_depth > 0 ? ncclSuccess : launch_group();
  });
}

// A handle is the stream's number. As in CUDA, null is the default stream.
c10::Stream stream_of(cudaStream_t handle) {
  return c10::Stream(c10::Stream::UNSAFE, sim::device(), reinterpret_cast<std::intptr_t>(handle));
}

class SimulatedPlatform final : public comm::nccl::Platform {
 public:
  explicit SimulatedPlatform(Options options) : options_(std::move(options)) {}

  [[nodiscard]] c10::DeviceType device_type() const override { return sim::kDeviceType; }
  [[nodiscard]] std::string identity(c10::Device /*device*/) const override { return std::to_string(library().card); }
  [[nodiscard]] void* handle(c10::Stream stream) const override {
    return reinterpret_cast<void*>(stream.id()); // NOLINT(performance-no-int-to-ptr)
  }
  [[nodiscard]] std::vector<std::string> probe_command() const override { return options_.probe_command; }
  [[nodiscard]] comm::nccl::Timeouts timeouts() const override { return options_.timeouts; }

  // Asking the simulator would order all later work after the collective, and hide the races that tests look for.
  [[nodiscard]] bool reached(const c10::Event& event) const override {
    TORCH_CHECK(event.was_marked_for_recording(), "an event was polled before it was recorded");
    const std::scoped_lock lock(library().mutex);
    return std::ranges::none_of(library().peers, [](const auto& entry) { return entry.second->stalled(); });
  }

 private:
  Options options_;
};

} // namespace

std::shared_ptr<const comm::nccl::Platform> load(Wire& wire, int rank, const Options& options) {
  const std::scoped_lock lock(library().mutex);
  library().wire = &wire;
  library().card = options.fault == Fault::SharedCard && rank == 1 ? 0 : rank;
  library().fault = options.fault;
  library().peer_access_disabled.reset();
  library().counts = {};
  return std::make_shared<SimulatedPlatform>(options);
}

void lose_connection() {
  const std::scoped_lock lock(library().mutex);
  for (const auto& [handle, peer] : library().peers) {
    peer->fail({ncclRemoteError, "the connection was closed"});
  }
}

void stall_device() {
  const std::scoped_lock lock(library().mutex);
  for (const auto& [handle, peer] : library().peers) {
    peer->stall();
  }
}

Counts counts() {
  const std::scoped_lock lock(library().mutex);
  Counts result = library().counts;
  result.live = static_cast<int>(library().peers.size());
  return result;
}

// C linkage ignores the namespace, so these define the functions that nccl.h declares.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclInvalidArgument:
      return "invalid argument";
    case ncclInvalidUsage:
      return "invalid usage";
    case ncclRemoteError:
      return "remote error";
    default:
      return "error";
  }
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  return thread().last_error.c_str();
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  return call([&] {
    const std::int64_t id = (std::int64_t{getpid()} << 32) + ++library().ids_made;
    *uniqueId = {};
    std::memcpy(std::end(uniqueId->internal) - sizeof id, &id, sizeof id); // Last, so that an id cut short is noticed.
    return ncclSuccess;
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank, ncclConfig_t* config) {
  return call([&] {
    const ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER;
    if (config == nullptr || config->magic != fresh.magic || config->size != fresh.size) {
      throw Refusal(ncclInvalidArgument, "the configuration does not come from NCCL_CONFIG_INITIALIZER");
    }
    if (config->blocking != 0) {
      throw Refusal(ncclInvalidUsage, "a blocking communicator cannot be aborted safely");
    }
    std::int64_t id = 0;
    std::memcpy(&id, std::end(commId.internal) - sizeof id, sizeof id);
    if (id == 0) {
      throw Refusal(ncclInvalidArgument, "the id does not come from ncclGetUniqueId");
    }
    const bool cured = library().fault == Fault::PeerAccessHangs && library().peer_access_disabled == true;
    auto peer = std::make_unique<Peer>(*library().wire, id, rank, nranks, library().card,
                                       cured ? Fault::None : library().fault);
    *comm = reinterpret_cast<ncclComm_t>(peer.get());
    library().peers.emplace(*comm, std::move(peer));
    return ncclInProgress;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  return call([&] {
    Peer& peer = peer_of(comm);
    try {
      *asyncError = peer.poll();
    } catch (const Refusal& error) {
      thread().last_error = error.what();
      *asyncError = error.result;
    }
    return ncclSuccess;
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return call([&] {
    peer_of(comm).finalize();
    return ncclSuccess; // As documented, success does not mean that it has finished.
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return call([&] {
    if (!peer_of(comm).finalized()) {
      throw Refusal(ncclInvalidUsage, "ncclCommDestroy may wait for ever unless ncclCommFinalize has finished");
    }
    library().peers.erase(comm);
    ++library().counts.destroyed;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return call([&] {
    peer_of(comm);
    library().peers.erase(comm);
    ++library().counts.aborted;
    return ncclSuccess;
  });
}

ncclResult_t ncclGroupStart() {
  ++thread().group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return call([] {
    if (thread().group_depth == 0) {
      throw Refusal(ncclInvalidUsage, "no group is open on this thread");
    }
    return --thread().group_depth > 0 ? ncclSuccess : launch_group();
  });
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream) {
  return issue(comm, {Operation::AllGather, static_cast<const std::byte*>(sendbuff), static_cast<std::byte*>(recvbuff),
                      sendcount, datatype, -1, stream_of(stream)});
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount, ncclDataType_t datatype,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const ncclResult_t accepted = call([&] {
    if (op != ncclSum || datatype != ncclFloat32) {
      throw Refusal(ncclInvalidArgument, "the stand-in sums fp32, and reduces in no other way");
    }
    ++library().counts.reduce_scatters;
    return ncclSuccess;
  });
  return accepted != ncclSuccess
             ? accepted
             : issue(comm, {Operation::ReduceScatter, static_cast<const std::byte*>(sendbuff),
                            static_cast<std::byte*>(recvbuff), recvcount, datatype, -1, stream_of(stream)});
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return issue(comm, {Operation::Send, static_cast<const std::byte*>(sendbuff), nullptr, count, datatype, peer,
                      stream_of(stream)});
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return issue(
      comm, {Operation::Receive, nullptr, static_cast<std::byte*>(recvbuff), count, datatype, peer, stream_of(stream)});
}

} // extern "C"
// NOLINTEND(readability-identifier-naming)

} // namespace dt::nccl_stand_in
