#pragma once

#include <chrono>
#include <list>
#include <string>

#include "comm/world.h"

// Note [Stalls]
// Time on the processor proves nothing, since an endless loop has plenty. So a process says when it has done real work,
// and when it is blocked on other ranks. The job has stalled when some rank is blocked and no rank at all has done any
// work for the whole timeout; the ranks that are not blocked are the cause. A rank whose watchdog has fallen silent is
// stopped or cut off. Rank 0 judges the others, and they judge its silence. Time is counted in the watchdog's own
// ticks, so none passes while the job is suspended.

namespace dt::comm {

/// Says that this process has done real work. It is cheap enough to call for each operator, from any thread.
void note_progress() noexcept;

/// A shorter wait is not worth a Waiting.
inline constexpr std::chrono::milliseconds kNotableWait{50};

/// While one lives, this process counts as blocked on other ranks.
class Waiting {
 public:
  /// `place` follows "waited at".
  explicit Waiting(std::string place);
  ~Waiting();
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;

 private:
  std::list<std::string>::iterator entry_;
};

/// While one lives, a thread ends the whole job, with the rank and the cause named, if a rank stalls or if one on this
/// machine dies and the launcher does nothing about it. All ranks make one, and `world` outlives it.
///
/// A process has one such thread, with the timeout that was given last. With 0, a stall never ends the job.
class Watchdog {
 public:
  Watchdog(const World& world, std::chrono::seconds timeout);
  ~Watchdog();
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

 private:
  bool active_;
};

} // namespace dt::comm
