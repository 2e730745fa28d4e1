#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "comm/errors.h"

namespace dt::comm {

enum class Combine : std::uint8_t { Sum, Max };

struct Message {
  int from = 0;
  std::vector<std::int64_t> words;
};

/// The ranks of the job, and what their hosts say to each other, apart from every other World and from the program's
/// own MPI messages. All ranks make their Worlds in the same order.
///
/// One thread at a time uses a World. A wait gives up the core instead of spinning. A collective throws if the ranks
/// disagree on the call or its size, and throws PeerFailure if a rank has destroyed its World instead of joining.
class World {
 public:
  /// Collective. Starts MPI if nobody has, and then also ends it when the process exits. A process that no MPI
  /// launcher started is a world of one, and never touches MPI.
  World();
  /// Makes a world that never touches MPI. It is rank 0 of `ranks`, of which `local_ranks` share its machine, and the
  /// others always do and say the same as it.
  [[nodiscard]] static World rehearsal(int ranks, int local_ranks);
  /// It never waits for another rank.
  ~World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;

  /// Worlds pair up across ranks by this count of those that the process made before. Always 0 in a world of one.
  [[nodiscard]] int number() const;

  /// Whether there are other processes to talk to.
  [[nodiscard]] bool has_peers() const;
  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] int local_rank() const;
  [[nodiscard]] int local_size() const;
  /// Lists the ranks on this machine in ascending order.
  [[nodiscard]] const std::vector<int>& local_ranks() const;
  /// Names ranks for a message, as "ranks 0, 2 of 3", with "on" and their machines' names if the job has several.
  [[nodiscard]] std::string name(const std::vector<int>& ranks) const;

  void barrier();
  /// Combines in rank order, so that every rank gets the same bits.
  void all_reduce(std::span<double> values, Combine combine);
  void broadcast(std::span<std::byte> bytes, int root);
  /// `whole` has size() equal parts. This rank's is read, and the others are filled.
  void all_gather(std::span<std::byte> whole);
  /// An all-to-all: part r of `send` goes to rank r, and part r of `receive` comes from it. This rank's own part is
  /// neither read nor written.
  void exchange(std::span<std::byte> receive, std::span<const std::byte> send);
  /// Returns each rank's text, by rank.
  [[nodiscard]] std::vector<std::string> all_gather_text(std::string_view text);

  enum class Transfer : std::uint8_t { Gather, Exchange };
  /// Makes the check with which all_gather() or exchange() begins, for `part_bytes` that move some other way. When it
  /// returns, every rank has come to the same call.
  void agree(Transfer transfer, std::size_t part_bytes);
  /// A thread that waits for other ranks outside this class calls this now and then. It keeps this rank's messages
  /// moving, and throws PeerFailure once the World is abandoned.
  void attend();

  /// Sends a short message without waiting, to this rank too. Those from one rank to another arrive in order.
  void send(int to, std::span<const std::int64_t> words);
  /// Returns the next message, if one has arrived.
  [[nodiscard]] std::optional<Message> poll();

  /// Says that the other ranks cannot be relied on any more. Any thread may call it. Waits in this World then throw
  /// PeerFailure, and the process exits without MPI_Finalize, which would wait for them.
  void abandon() noexcept;
  [[nodiscard]] bool abandoned() const noexcept;

 private:
  struct State;
  explicit World(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

} // namespace dt::comm
