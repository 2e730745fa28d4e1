#include "tests/comm/stand_in/peer.h"

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "simulator/machine.h"

namespace dt::nccl_stand_in {
namespace {

constexpr std::array kNames{"ncclAllGather", "ncclSend", "ncclRecv", "ncclReduceScatter"};
constexpr std::size_t kNoteHeader = 3;      // Round, number of ranks, GPU.
constexpr std::size_t kOperationHeader = 3; // Kind, count, type.

std::size_t bytes_of(std::size_t count, ncclDataType_t type) {
  switch (type) {
    case ncclInt8:
    case ncclUint8:
      return count;
    case ncclFloat16:
    case ncclBfloat16:
      return count * 2;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32:
      return count * 4;
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64:
      return count * 8;
    default:
      throw Refusal(ncclInvalidArgument, "unknown data type");
  }
}

std::size_t bytes_of(const Operation& operation) {
  return bytes_of(operation.count, operation.type);
}

std::size_t words_for(std::size_t bytes) {
  return (bytes + sizeof(std::int64_t) - 1) / sizeof(std::int64_t);
}

bool is_collective(Operation::Kind kind) {
  return kind == Operation::AllGather || kind == Operation::ReduceScatter;
}

/// Terms are added as they arrive, since NCCL promises no order.
void add_floats(std::byte* sums, const void* terms, std::size_t count) {
  for (std::size_t index = 0; index < count; ++index) {
    float term = 0;
    std::memcpy(&term, static_cast<const std::byte*>(terms) + (index * sizeof term), sizeof term);
    reinterpret_cast<float*>(sums)[index] += term;
  }
}

bool concerns(const Operation& operation, int peer) {
  return is_collective(operation.kind) || operation.peer == peer;
}

Operation::Kind mirror(Operation::Kind kind) {
  if (is_collective(kind)) {
    return kind;
  }
  return kind == Operation::Send ? Operation::Receive : Operation::Send;
}

sim::Use use(const std::byte* data, std::size_t bytes, bool writes) {
  return {{sim::address_of(data), sim::address_of(data) + bytes}, writes};
}

std::vector<sim::Use> uses_of(const Operation& operation, int rank, int size) {
  const std::size_t bytes = bytes_of(operation);
  std::vector<sim::Use> uses;
  if (operation.kind == Operation::ReduceScatter) {
    if (operation.to != operation.from + rank * bytes) {
      throw Refusal(ncclInvalidUsage, "the stand-in reduces only in place, as recvbuff == sendbuff + rank * recvcount");
    }
    for (int r = 0; r < size; ++r) {
      uses.push_back(use(operation.from + r * bytes, bytes, r == rank));
    }
    return uses;
  }
  if (operation.kind != Operation::Receive) {
    uses.push_back(use(operation.from, bytes, false));
  }
  if (operation.kind == Operation::Receive) {
    uses.push_back(use(operation.to, bytes, true));
  }
  for (int r = 0; r < size && operation.kind == Operation::AllGather; ++r) {
    if (r != rank || operation.to + r * bytes != operation.from) {
      uses.push_back(use(operation.to + r * bytes, bytes, true));
    }
  }
  return uses;
}

void refuse_overlaps(const std::vector<sim::Use>& uses) {
  for (auto a = uses.begin(); a != uses.end(); ++a) {
    for (auto b = uses.begin(); b != a; ++b) {
      if ((a->writes || b->writes) && a->region.begin < b->region.end && b->region.begin < a->region.end) {
        throw Refusal(ncclInvalidUsage, "buffers overlap, and not as sendbuff == recvbuff + rank * sendcount");
      }
    }
  }
}

} // namespace

Peer::Peer(Wire& wire, std::int64_t id, int rank, int size, int card, Fault fault)
    : wire_(wire), id_(id), rank_(rank), size_(size), card_(card), fault_(fault) {
  if (rank < 0 || rank >= size) {
    throw Refusal(ncclInvalidArgument, "the rank is out of range");
  }
  begin(Round::Start);
}

void Peer::require_idle() const {
  if (error_) {
    throw Refusal(ncclInvalidUsage, "a communicator with an error can only be aborted");
  }
  if (busy_) {
    throw Refusal(ncclInvalidUsage, "the last call is still in progress; poll ncclCommGetAsyncError first");
  }
  if (round_ == Round::Finalize) {
    throw Refusal(ncclInvalidUsage, "the communicator has been finalized");
  }
}

void Peer::validate(const Operation& operation) const {
  require_idle();
  if (!is_collective(operation.kind) && (operation.peer < 0 || operation.peer >= size_)) {
    throw Refusal(ncclInvalidArgument, "the peer is out of range");
  }
  try {
    sim::machine().check_resident(kNames.at(operation.kind), uses_of(operation, rank_, size_));
  } catch (const c10::Error& error) {
    throw Refusal(ncclInvalidArgument, error.what_without_backtrace());
  }
}

void Peer::launch(std::vector<Operation> operations) {
  std::vector<sim::Use> uses;
  for (const Operation& operation : operations) {
    std::ranges::copy(uses_of(operation, rank_, size_), std::back_inserter(uses));
  }
  refuse_overlaps(uses);
  operations_ = std::move(operations);
  begin(Round::Launch);
}

void Peer::finalize() {
  require_idle();
  operations_.clear();
  begin(Round::Finalize);
}

bool Peer::involves(int peer) const {
  if (round_ != Round::Launch) {
    return peer != rank_;
  }
  return std::ranges::any_of(operations_, [&](const Operation& operation) { return concerns(operation, peer); });
}

void Peer::begin(Round round) {
  round_ = round;
  busy_ = true;
  polled_ = false;
  for (int peer = 0; peer < size_; ++peer) {
    if (involves(peer)) {
      wire_.send(id_, rank_, peer, note_for(peer));
      awaited_.push_back(peer);
    }
  }
}

// The simulator computes at once, so the bytes are already those that a kernel would read.
Words Peer::note_for(int peer) const {
  Words note{static_cast<std::int64_t>(round_), size_, card_};
  for (const Operation& operation : operations_) {
    if (!concerns(operation, peer)) {
      continue;
    }
    note.insert(note.end(), {operation.kind, static_cast<std::int64_t>(operation.count), operation.type});
    if (operation.kind != Operation::Receive) {
      const std::size_t start = note.size();
      note.resize(start + words_for(bytes_of(operation)));
      const std::size_t skipped = operation.kind == Operation::ReduceScatter ? peer * bytes_of(operation) : 0;
      std::memcpy(note.data() + start, operation.from + skipped, bytes_of(operation));
    }
  }
  return note;
}

void Peer::accept(int peer, const Words& note) {
  const auto differ = [&](const std::string& how) {
    return Refusal(ncclInvalidUsage, c10::str("ranks ", rank_, " and ", peer, " differ in ", how));
  };
  if (note.at(0) != static_cast<std::int64_t>(round_)) {
    throw differ("the order of their calls");
  }
  if (note.at(1) != size_) {
    throw differ("the number of ranks");
  }
  if (peer != rank_ && note.at(2) == card_) {
    throw Refusal(ncclInvalidUsage, c10::str("ranks ", rank_, " and ", peer, " are on one GPU"));
  }

  std::vector<const Operation*> unmatched;
  for (const Operation& operation : operations_) {
    if (concerns(operation, peer)) {
      unmatched.push_back(&operation);
    }
  }
  for (std::size_t at = kNoteHeader; at < note.size();) {
    const auto kind = static_cast<Operation::Kind>(note[at]);
    const auto match = std::ranges::find(unmatched, mirror(kind), &Operation::kind);
    if (match == unmatched.end()) {
      throw differ(c10::str("the order of their calls: nothing in this group matches ", kNames.at(kind)));
    }
    const Operation& mine = **match;
    unmatched.erase(match);
    if (note.at(at + 1) != static_cast<std::int64_t>(mine.count) || note.at(at + 2) != mine.type) {
      throw differ(c10::str("the count or type of ", kNames.at(mine.kind)));
    }
    at += kOperationHeader;
    if (kind != Operation::Receive) {
      const std::size_t bytes = bytes_of(mine);
      std::byte* to = mine.to + (kind == Operation::AllGather ? peer * bytes : 0);
      if (kind == Operation::ReduceScatter) {
        add_floats(to, note.data() + at, peer == rank_ ? 0 : mine.count);
      } else if (fault_ != Fault::PeerAccessHangs) {
        std::memcpy(to, note.data() + at, bytes);
      }
      if (fault_ == Fault::Corrupts && rank_ == 1 && peer != rank_ && bytes > 0) {
        to[bytes - 1] ^= std::byte{1};
      }
      at += words_for(bytes);
    }
  }
  if (!unmatched.empty()) {
    throw differ(c10::str("the order of their calls: nothing matches ", kNames.at(unmatched.front()->kind)));
  }
}

void Peer::enqueue() const {
  for (const Operation& operation : operations_) {
    const c10::StreamGuard guard(operation.stream);
    // Sends overlap receives, which take the time of the link that GPUs without peer access share.
    const std::size_t peers = is_collective(operation.kind) ? size_ - 1 : 1;
    const auto received = static_cast<double>(operation.kind == Operation::Send ? 0 : peers * bytes_of(operation));
    try {
      sim::machine().run_kernel(kNames.at(operation.kind), received / sim::machine().options().profile.upload_bytes,
                                uses_of(operation, rank_, size_));
    } catch (const c10::Error& race) {
      throw Refusal(ncclUnhandledCudaError, race.what_without_backtrace());
    }
  }
}

ncclResult_t Peer::poll() {
  if (error_) {
    throw Refusal(*error_);
  }
  if (!busy_) {
    return ncclSuccess;
  }
  if (!std::exchange(polled_, true) || fault_ == Fault::StartHangs) {
    return ncclInProgress;
  }
  try {
    std::erase_if(awaited_, [&](int peer) {
      const std::optional<Words> note = wire_.receive(id_, peer, rank_);
      if (note) {
        accept(peer, *note);
      }
      return note.has_value();
    });
    if (!awaited_.empty()) {
      return ncclInProgress;
    }
    enqueue();
  } catch (const Refusal& error) {
    error_ = error;
    throw;
  }
  stalled_ = stalled_ || (round_ == Round::Launch && fault_ == Fault::PeerAccessHangs);
  busy_ = false;
  return ncclSuccess;
}

} // namespace dt::nccl_stand_in
