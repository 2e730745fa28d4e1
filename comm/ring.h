#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "comm/world.h"

namespace dt::comm {

/// Moves bytes between the ranks of one machine, through memory that all of them map.
///
/// Each rank has an outbox of a few slots, small enough to stay in the processor's cache. In a round it fills its next
/// slot with a run for each other rank, and reads its runs in theirs. It counts the rounds that it has posted and those
/// that it has taken, so a slot is free again once all have taken the round that was in it.
class Ring {
 public:
  /// Writes the bytes for rank `to` from `offset` on. Where all get the same, it is called for one of them.
  using Fill = std::function<void(int to, std::size_t offset, std::span<std::byte> run)>;
  /// Reads `bytes` from `offset` on, of what each rank sent. This rank's entry is null, and may be changed.
  using Take = std::function<void(std::size_t offset, std::size_t bytes, std::span<const void*> runs)>;

  /// Collective. Returns null, on all ranks, unless all can map one memory. `slot_bytes` is the same on all.
  [[nodiscard]] static std::unique_ptr<Ring> open(World& world, std::size_t slot_bytes);
  /// It never waits. A rank that still needs this one throws PeerFailure.
  ~Ring();
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;

  /// Collective. Moves `bytes` from each rank to each other, in runs that start at multiples of 64.
  void circulate(World::Transfer transfer, std::size_t bytes, const Fill& fill, const Take& take);

 private:
  struct Bell;
  struct Counts;

  Ring(World& world, std::size_t slot_bytes);
  [[nodiscard]] std::size_t outboxes_offset() const;
  [[nodiscard]] std::size_t total_bytes() const;
  [[nodiscard]] Bell& bell() const;
  [[nodiscard]] Counts& counts(int rank) const;
  [[nodiscard]] std::byte* slot(int rank, std::uint64_t round) const;

  [[nodiscard]] bool may_post(std::uint64_t end) const;
  [[nodiscard]] bool may_take() const;
  void await_turn(std::uint64_t end) const;
  void wake_others() const;
  void leave() const;

  World& world_;
  /// A slot has a run of this size for each other rank.
  std::size_t run_bytes_;
  std::size_t slot_bytes_;
  std::byte* memory_ = nullptr;
  std::vector<const void*> runs_;
};

} // namespace dt::comm
