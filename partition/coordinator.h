#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace dt::partition {

/// What ranks say to rank 0, and what it announces to all.
struct Note {
  enum class Kind : std::uint8_t {
    // These kinds go to rank 0. For the first three `count` is how often the sender has run `key`: if rank 0 has
    // announced it more
    // often, the announcement on its way answers the note.
    Want,
    Need, // The rank is blocked on it.
    Withdraw,
    Join,   // The rank's next joint task is `text`. It is tentative if `key` is 1.
    Parked, // The rank is blocked on its joint task number `count`, from 1.
    Failed,
    // These kinds come from rank 0.
    RunKeyed,
    RunJoint,
    DropTentative,   // A rank whose next joint task is tentative takes it back.
    StopForFailure,  // The rank that has failed is `key`.
    StopForMismatch, // Described by `text`.
  };
  Kind kind = Kind::Want;
  std::int64_t key = 0;
  std::int64_t count = 0;
  std::string text;

  [[nodiscard]] std::vector<std::int64_t> encode() const;
  [[nodiscard]] static Note decode(const std::vector<std::int64_t>& words);
};

/// Rank 0's view of what every rank waits for, from which it decides what all of them run next.
///
/// A joint task runs when every rank has joined it. A keyed task runs when each rank either wants it or is parked at a
/// joint task that others have yet to reach, or else when some rank has been blocked on it for `patience`.
/// Where the ranks' next joint tasks differ, the tentative ones are dropped. If there is none, all ranks stop.
class Coordinator {
 public:
  using Clock = std::chrono::steady_clock;

  Coordinator(int ranks, Clock::duration patience);

  void hear(int rank, const Note& note, Clock::time_point now);
  /// The next announcement, if one is due.
  [[nodiscard]] std::optional<Note> next(Clock::time_point now);

 private:
  struct Wish {
    std::int64_t key;
    std::vector<bool> wanted_by;
    std::optional<Clock::time_point> needed_since;
  };
  struct Rank {
    std::deque<Note> joined;
    std::int64_t parked_at = 0;
  };

  void hear_wish(int rank, const Note& note, Clock::time_point now);
  [[nodiscard]] bool due(const Wish& wish, Clock::time_point now) const;
  [[nodiscard]] std::optional<Note> next_joint();
  [[nodiscard]] bool drop_tentative();

  Clock::duration patience_;
  std::vector<Rank> ranks_;
  std::vector<Wish> wishes_; // Oldest first.
  std::map<std::int64_t, std::int64_t> announced_;
  std::int64_t joint_announced_ = 0;
  std::optional<int> failed_rank_;
  bool stopped_ = false;
};

} // namespace dt::partition
