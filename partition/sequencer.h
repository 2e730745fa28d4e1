#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "comm/watchdog.h"
#include "comm/world.h"
#include "partition/coordinator.h"

namespace dt::partition {

/// Runs all of a rank's collectives on one thread, in an order that rank 0 announces from the ranks' requests. That
/// thread serves its peers whatever the rank's own code is doing, so ranks may take different paths without hanging.
/// A rank without peers has no thread: its tasks run in the call that submits them.
///
/// A *joint* task is submitted by every rank, in the same order. A *keyed* task, such as gathering a bucket, may be
/// asked for by any rank; those that did not ask take part through `serve`. A *meeting* is a joint task that a rank
/// waits for at once, so that it cannot go on before the slowest rank has come as far.
///
/// Note [Issued and done]
/// A finished task has only *issued* its device work. A consumer waits here first, and then for the fence that the
/// task recorded: waiting on an event that is not recorded yet would silently do nothing.
class Sequencer {
 public:
  using Work = std::function<void()>;
  struct Task;
  using Ticket = std::shared_ptr<Task>;

  struct Callbacks {
    /// Takes part in a keyed task that this rank did not ask for.
    std::function<void(std::int64_t key)> serve;
    /// Polled while there is nothing to do; throws if the transport has failed.
    Work check = [] {};
    /// Comes before each meeting with peers, on the thread that meets them. Its result lives until the meeting ends.
    std::function<std::shared_ptr<void>(const std::string& name)> before_meeting = [](const std::string&) {
      return nullptr;
    };
  };

  /// From here on only this object's tasks may use `world`.
  /// A rank that stalls ends the job after `stall_timeout`, or never if that is 0; see Note [Stalls].
  Sequencer(comm::World& world, Callbacks callbacks, std::chrono::seconds stall_timeout = {});
  /// Unless finish() came first, tells the other ranks that this one failed.
  ~Sequencer();
  Sequencer(const Sequencer&) = delete;
  Sequencer& operator=(const Sequencer&) = delete;

  /// Ranks that name different tasks at the same point all stop, with both names.
  [[nodiscard]] Ticket join(std::string name, Work work);
  /// Joins and waits, which makes a meeting.
  void together(std::string name, Work work = [] {});
  /// Does the same, and returns true. But a `tentative` meeting is taken back if another rank is at a different task:
  /// the call then returns false, and that task is still to be joined.
  [[nodiscard]] bool meet(std::string name, Work work, bool tentative);
  /// At most one request for a key is open at a time.
  [[nodiscard]] Ticket ask(std::int64_t key, Work work);
  /// Takes back a request, unless it has begun to run.
  [[nodiscard]] bool withdraw(const Ticket& ticket);
  /// Throws if this rank or another has failed. An empty ticket is done.
  void wait(const Ticket& ticket);

  /// Joint. Serves the other ranks until all are here.
  void finish();

 private:
  [[nodiscard]] Ticket submit(std::string name, Work work, bool tentative);
  void tell_root(Note note);
  void loop();
  bool exchange_notes();
  void run(const Note& announcement);
  void stop(std::exception_ptr failure);

  comm::World& world_;
  Callbacks callbacks_;
  comm::Watchdog watchdog_;

  // Only the sequencer's thread uses these members.
  std::optional<Coordinator> coordinator_;
  std::deque<Note> announced_;
  bool finished_ = false;

  std::mutex mutex_;
  std::condition_variable has_mail_;
  std::condition_variable progressed_;
  std::vector<Note> outbox_;
  std::deque<Ticket> joined_;
  std::int64_t joint_count_ = 0;
  std::map<std::int64_t, Ticket> asked_;
  std::map<std::int64_t, std::int64_t> times_run_;
  int waiters_ = 0;
  std::string awaited_; // The latest waiter waits for this task.
  bool stopped_ = false;
  std::exception_ptr failure_;

  std::thread thread_;
};

} // namespace dt::partition
