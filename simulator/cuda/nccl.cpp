// The part of NCCL that dt uses, among the processes of one machine. Ranks really meet, over sockets, and a call is
// over when it returns. So ranks that disagree on a size are refused. For the data, see Note [Values].

#include <nccl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <memory>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "simulator/cuda/log.h"
#include "simulator/cuda/memory.h"
#include "simulator/cuda/stubs.h"

namespace dt::stand_in {

class Socket {
 public:
  explicit Socket(int descriptor = ::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) : descriptor_(descriptor) {}
  ~Socket() { ::close(descriptor_); }
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;

  [[nodiscard]] int descriptor() const { return descriptor_; }

  [[nodiscard]] bool send(const void* data, std::size_t bytes) const {
    return move_all(bytes, [&](std::size_t done) {
      return ::send(descriptor_, static_cast<const char*>(data) + done, bytes - done, MSG_NOSIGNAL);
    });
  }

  [[nodiscard]] bool receive(void* data, std::size_t bytes) const {
    return move_all(
        bytes, [&](std::size_t done) { return ::recv(descriptor_, static_cast<char*>(data) + done, bytes - done, 0); });
  }

 private:
  template <typename Move>
  static bool move_all(std::size_t bytes, const Move& move) {
    for (std::size_t done = 0; done < bytes;) {
      const ssize_t moved = TEMP_FAILURE_RETRY(move(done));
      if (moved <= 0) {
        return false;
      }
      done += moved;
    }
    return true;
  }

  int descriptor_;
};

/// A socket to each other rank.
using Communicator = std::vector<std::unique_ptr<Socket>>;

namespace {

using namespace std::chrono_literals;

constexpr auto kTimeToMeet = 60s;

ncclResult_t refuse_nccl(const char* call, const char* reason) {
  log_refusal(call, reason);
  return ncclInvalidUsage;
}

struct Greeting {
  int rank = 0;
  /// Equal for two ranks that NCCL would find on one GPU.
  std::size_t place = 0;
};

/// An abstract address, which leaves no file.
sockaddr_un address_of(const ncclUniqueId& id, int rank) {
  sockaddr_un address{.sun_family = AF_UNIX};
  std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.64s-%d", id.internal, rank);
  return address;
}

std::unique_ptr<Socket> call_rank(const ncclUniqueId& id, int rank) {
  const sockaddr_un address = address_of(id, rank);
  auto socket = std::make_unique<Socket>();
  const auto deadline = std::chrono::steady_clock::now() + kTimeToMeet;
  while (::connect(socket->descriptor(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 &&
         std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(2ms);
  }
  return socket;
}

/// Each rank calls those before it, and is called by those after it.
ncclResult_t meet(Communicator** made, int size, const ncclUniqueId& id, int rank) {
  if (enter_context("ncclCommInitRank") != cudaSuccess) {
    return ncclUnhandledCudaError;
  }
  const char* host = std::getenv("NCCL_HOSTID");
  const Greeting own{rank, std::hash<std::string>{}(std::string(host != nullptr ? host : "") + " " +
                                                    std::to_string(visible_cards().at(current_device())))};
  const Socket listener;
  const sockaddr_un address = address_of(id, rank);
  const timeval patience{.tv_sec = kTimeToMeet.count()};
  if (::setsockopt(listener.descriptor(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) != 0 ||
      ::bind(listener.descriptor(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      ::listen(listener.descriptor(), size) != 0) {
    return ncclSystemError;
  }
  auto peers = std::make_unique<Communicator>(size);
  for (int met = 0; met + 1 < size; ++met) {
    auto socket = met < rank
                      ? call_rank(id, met)
                      : std::make_unique<Socket>(::accept4(listener.descriptor(), nullptr, nullptr, SOCK_CLOEXEC));
    Greeting other;
    if (!socket->send(&own, sizeof own) || !socket->receive(&other, sizeof other)) {
      return ncclRemoteError;
    }
    if (other.place == own.place) {
      return refuse_nccl("ncclCommInitRank", "two ranks use one GPU");
    }
    peers->at(other.rank) = std::move(socket);
  }
  *made = peers.release();
  return ncclSuccess;
}

struct Transfer {
  const Socket* peer;
  const void* data;
  std::size_t bytes;
};

struct Header {
  std::size_t bytes;
  std::size_t value_bytes;
};

/// The calling thread's transfers, which start together when its outermost group ends.
struct Group {
  int depth = 0;
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
};
thread_local Group group;

bool send_all(const std::vector<Transfer>& sends) {
  for (const auto& [peer, data, bytes] : sends) {
    const std::vector<std::byte> values = read_values(data, bytes).value_or(std::vector<std::byte>());
    const Header header{bytes, values.size()};
    if (!peer->send(&header, sizeof header) || !peer->send(values.data(), values.size())) {
      return false;
    }
  }
  return true;
}

/// Each has a thread of its own, since a sender waits until its values are taken.
ncclResult_t receive_one(Transfer transfer) {
  Header header{};
  if (!transfer.peer->receive(&header, sizeof header)) {
    return ncclRemoteError;
  }
  std::vector<std::byte> values(header.value_bytes);
  if (!transfer.peer->receive(values.data(), values.size())) {
    return ncclRemoteError;
  }
  if (header.bytes != transfer.bytes) {
    return refuse_nccl("ncclRecv", "the ranks disagree on the size");
  }
  write_values(transfer.data, transfer.bytes, values.empty() ? std::nullopt : Values(std::move(values)));
  return ncclSuccess;
}

ncclResult_t end_group() {
  if (--group.depth > 0) {
    return ncclSuccess;
  }
  const Group ended = std::exchange(group, {});
  std::vector<std::future<ncclResult_t>> arrivals;
  for (const Transfer& transfer : ended.receives) {
    arrivals.push_back(std::async(std::launch::async, receive_one, transfer));
  }
  ncclResult_t result = send_all(ended.sends) ? ncclSuccess : ncclRemoteError;
  for (auto& arrival : arrivals) {
    const ncclResult_t received = arrival.get();
    result = result != ncclSuccess ? result : received;
  }
  count(Count::Collectives);
  return result;
}

ncclResult_t add_transfer(const char* call, std::vector<Transfer>& list, Transfer transfer, ncclDataType_t type) {
  if (type != ncclUint8 || transfer.peer == nullptr || !on_device(transfer.data, transfer.bytes)) {
    return refuse_nccl(call, "the stand-in moves bytes of device memory between different ranks, and nothing else");
  }
  ++group.depth;
  list.push_back(transfer);
  return end_group();
}

ncclResult_t gather_in_place(const void* own, const std::byte* whole, std::size_t bytes, ncclDataType_t type,
                             const Communicator& peers) {
  if (type != ncclUint8 || !on_device(whole, bytes * peers.size())) {
    return refuse_nccl("ncclAllGather", "the stand-in gathers bytes of device memory, and nothing else");
  }
  ++group.depth;
  for (std::size_t rank = 0; rank < peers.size(); ++rank) {
    if (peers[rank]) {
      group.sends.push_back({peers[rank].get(), own, bytes});
      group.receives.push_back({peers[rank].get(), whole + (rank * bytes), bytes});
    } else {
      write_values(whole + (rank * bytes), bytes, read_values(own, bytes));
    }
  }
  return end_group();
}

int make_id(ncclUniqueId* id) {
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "dt-nccl-stand-in-%d-%x", ::getpid(), std::random_device()());
  return ncclSuccess;
}

} // namespace

DT_RETURNS(ncclGetUniqueId, make_id(id), ncclUniqueId* id)
DT_RETURNS(ncclCommInitRankConfig, meet(made, size, id, rank), Communicator** made, int size, ncclUniqueId id, int rank)
DT_RETURNS(ncclCommGetAsyncError, *out = ncclSuccess, const Communicator*, ncclResult_t* out)
DT_RETURNS(ncclCommFinalize, ncclSuccess)
DT_RETURNS(ncclCommDestroy, (delete peers, ncclSuccess), const Communicator* peers)
DT_RETURNS(ncclCommAbort, (delete peers, ncclSuccess), const Communicator* peers)
DT_RETURNS(ncclGroupStart, (++group.depth, ncclSuccess))
DT_RETURNS(ncclGroupEnd, end_group())
DT_RETURNS(ncclSend, add_transfer("ncclSend", group.sends, {peers->at(peer).get(), data, bytes}, type),
           const void* data, std::size_t bytes, ncclDataType_t type, int peer, const Communicator* peers)
DT_RETURNS(ncclRecv, add_transfer("ncclRecv", group.receives, {peers->at(peer).get(), data, bytes}, type),
           const void* data, std::size_t bytes, ncclDataType_t type, int peer, const Communicator* peers)
DT_RETURNS(ncclAllGather, gather_in_place(own, whole, bytes, type, *peers), const void* own, const std::byte* whole,
           std::size_t bytes, ncclDataType_t type, const Communicator* peers)

} // namespace dt::stand_in
