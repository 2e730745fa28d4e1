#pragma once

#include <c10/core/Stream.h>
#include <nccl.h>

#include <cstddef>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "tests/comm/nccl_stand_in.h"
#include "tests/comm/stand_in/wire.h"

namespace dt::nccl_stand_in {

/// Becomes the result of an NCCL call, and the text of ncclGetLastError.
struct Refusal : std::runtime_error {
  Refusal(ncclResult_t code, const std::string& text) : std::runtime_error(text), result(code) {}
  ncclResult_t result;
};

struct Operation {
  enum Kind : std::uint8_t { AllGather, Send, Receive, ReduceScatter };

  Kind kind = AllGather;
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  std::size_t count = 0;
  ncclDataType_t type = ncclUint8;
  int peer = -1; // Of a Send or a Receive.
  c10::Stream stream;
};

/// One rank of a communicator.
///
/// Start-up, a launch and finalizing are each a round: one note to every rank involved, which lists the operations
/// with that rank and carries their data, and one note back that must be its mirror image. The state stays
/// ncclInProgress until the caller has polled for the end of the round. Only then do the reads and writes go on the
/// stream, so whatever the caller put there in the meantime races with them.
class Peer {
 public:
  Peer(Wire& wire, std::int64_t id, int rank, int size, int card, Fault fault);

  /// Throws if NCCL would refuse it at once.
  void validate(const Operation& operation) const;
  void launch(std::vector<Operation> operations);
  void finalize();
  /// Throws the communicator's error, now and ever after.
  [[nodiscard]] ncclResult_t poll();

  void fail(const Refusal& error) { error_ = error; }
  void stall() { stalled_ = true; }
  [[nodiscard]] bool stalled() const { return stalled_; }
  [[nodiscard]] bool finalized() const { return round_ == Round::Finalize && !busy_; }

 private:
  enum class Round : std::uint8_t { Start, Launch, Finalize };

  void require_idle() const;
  void begin(Round round);
  [[nodiscard]] bool involves(int peer) const;
  [[nodiscard]] Words note_for(int peer) const;
  void accept(int peer, const Words& note);
  void enqueue() const;

  Wire& wire_;
  std::int64_t id_;
  int rank_;
  int size_;
  int card_;
  Fault fault_;

  Round round_ = Round::Start;
  bool busy_ = false;
  bool polled_ = false;
  bool stalled_ = false;
  std::vector<int> awaited_;
  std::vector<Operation> operations_;
  std::optional<Refusal> error_;
};

} // namespace dt::nccl_stand_in
