#include "partition/sequencer.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <utility>

#include "comm/errors.h"

namespace dt::partition {
namespace {

using namespace std::chrono_literals;

/// Long enough for a rank that is merely behind to ask too, so that the transfer is not made twice.
constexpr auto kPatience = 10ms;
/// MPI cannot sleep until a message arrives, so the thread polls, ever more slowly while nothing happens.
constexpr std::chrono::microseconds kShortestNap = 20us;
constexpr std::chrono::microseconds kLongestNapWhileAwaited = 100us;
constexpr std::chrono::microseconds kLongestNap = 1ms;
/// How long a failing rank keeps taking part in the tasks that were announced before its failure.
constexpr auto kGrace = 2s;

} // namespace

struct Sequencer::Task {
  Work work;
  std::optional<std::int64_t> key;
  std::int64_t joint_number = 0;
  std::string name = "a transfer of weights";
  bool tentative = false;
  bool begun = false;
  bool done = false;
};

Sequencer::Sequencer(comm::World& world, Callbacks callbacks, std::chrono::seconds stall_timeout)
    : world_(world), callbacks_(std::move(callbacks)), watchdog_(world, stall_timeout) {
  if (world_.has_peers()) {
    if (world_.rank() == 0) {
      coordinator_.emplace(world_.size(), kPatience);
    }
    thread_ = std::thread([this] { loop(); });
  }
}

Sequencer::~Sequencer() {
  if (!thread_.joinable()) {
    return;
  }
  {
    std::unique_lock lock(mutex_);
    tell_root({.kind = Note::Kind::Failed});
    if (!progressed_.wait_for(lock, kGrace, [&] { return stopped_; })) {
      stopped_ = true;
      world_.abandon();
    }
  }
  thread_.join();
}

Sequencer::Ticket Sequencer::join(std::string name, Work work) {
  return submit(std::move(name), std::move(work), /*tentative=*/false);
}

Sequencer::Ticket Sequencer::submit(std::string name, Work work, bool tentative) {
  if (!thread_.joinable()) {
    work();
    return nullptr;
  }
  const std::scoped_lock lock(mutex_);
  joined_.push_back(std::make_shared<Task>(
      Task{.work = std::move(work), .joint_number = ++joint_count_, .name = name, .tentative = tentative}));
  tell_root({.kind = Note::Kind::Join, .key = tentative ? 1 : 0, .text = std::move(name)});
  return joined_.back();
}

void Sequencer::together(std::string name, Work work) {
  static_cast<void>(meet(std::move(name), std::move(work), /*tentative=*/false));
}

bool Sequencer::meet(std::string name, Work work, bool tentative) {
  const auto meeting = thread_.joinable() ? callbacks_.before_meeting(name) : nullptr;
  const Ticket ticket = submit(std::move(name), std::move(work), tentative);
  wait(ticket);
  return !ticket || ticket->begun;
}

Sequencer::Ticket Sequencer::ask(std::int64_t key, Work work) {
  if (!thread_.joinable()) {
    work();
    return nullptr;
  }
  const std::scoped_lock lock(mutex_);
  auto ticket = std::make_shared<Task>(Task{.work = std::move(work), .key = key});
  if (!asked_.emplace(key, ticket).second && !stopped_) {
    throw std::logic_error("the same transfer was asked for twice at once");
  }
  tell_root({.kind = Note::Kind::Want, .key = key, .count = times_run_[key]});
  return ticket;
}

bool Sequencer::withdraw(const Ticket& ticket) {
  const std::scoped_lock lock(mutex_);
  if (!ticket || !ticket->key || ticket->begun) {
    return false;
  }
  const std::int64_t key = *ticket->key;
  asked_.erase(key);
  tell_root({.kind = Note::Kind::Withdraw, .key = key, .count = times_run_[key]});
  return true;
}

void Sequencer::wait(const Ticket& ticket) {
  if (!ticket) {
    return;
  }
  std::unique_lock lock(mutex_);
  if (!ticket->begun && !ticket->done) {
    const auto& key = ticket->key;
    tell_root(key ? Note{.kind = Note::Kind::Need, .key = *key, .count = times_run_[*key]}
                  : Note{.kind = Note::Kind::Parked, .count = ticket->joint_number});
  }
  ++waiters_;
  awaited_ = ticket->name;
  progressed_.wait(lock, [&] { return ticket->done || stopped_; });
  --waiters_;
  if (!ticket->done) {
    std::rethrow_exception(failure_ ? failure_ : std::make_exception_ptr(std::logic_error("the engine has ended")));
  }
}

void Sequencer::finish() {
  together("the end of the engine", [this] { finished_ = true; });
}

void Sequencer::tell_root(Note note) {
  outbox_.push_back(std::move(note));
  has_mail_.notify_one();
}

void Sequencer::loop() {
  try {
    std::chrono::microseconds nap = kShortestNap;
    // This thread says so, and not the waiters: while it runs a task, they wait for their own rank.
    std::optional<comm::Waiting> waiting;
    while (true) {
      bool active = exchange_notes();
      if (!announced_.empty()) {
        const Note announcement = std::move(announced_.front());
        announced_.pop_front();
        waiting.reset();
        run(announcement);
        comm::note_progress();
        active = true;
      } else {
        callbacks_.check();
      }
      std::unique_lock lock(mutex_);
      if (stopped_ || finished_) {
        stopped_ = true;
        progressed_.notify_all();
        return;
      }
      if (waiters_ == 0) {
        waiting.reset();
      } else if (!waiting && nap >= kLongestNapWhileAwaited) {
        waiting.emplace(awaited_);
      }
      if (active) {
        nap = kShortestNap;
      } else {
        has_mail_.wait_for(lock, nap, [&] { return !outbox_.empty(); });
        nap = std::min(nap * 2, waiters_ > 0 ? kLongestNapWhileAwaited : kLongestNap);
      }
    }
  } catch (...) {
    // The peers may be inside a collective that this rank will never complete. Ending the process ends them.
    world_.abandon();
    stop(std::current_exception());
  }
}

bool Sequencer::exchange_notes() {
  std::vector<Note> outgoing;
  {
    const std::scoped_lock lock(mutex_);
    outgoing.swap(outbox_);
  }
  bool active = !outgoing.empty();
  const auto now = Coordinator::Clock::now();
  for (const Note& note : outgoing) {
    if (coordinator_) {
      coordinator_->hear(0, note, now);
    } else {
      world_.send(0, note.encode());
    }
  }
  while (const auto message = world_.poll()) {
    active = true;
    if (coordinator_) {
      coordinator_->hear(message->from, Note::decode(message->words), now);
    } else {
      announced_.push_back(Note::decode(message->words));
    }
  }
  while (auto announcement = coordinator_ ? coordinator_->next(now) : std::nullopt) {
    for (int rank = 1; rank < world_.size(); ++rank) {
      world_.send(rank, announcement->encode());
    }
    announced_.push_back(std::move(*announcement));
  }
  return active;
}

void Sequencer::run(const Note& announcement) {
  if (announcement.kind == Note::Kind::StopForFailure) {
    stop(std::make_exception_ptr(comm::PeerFailure("rank " + std::to_string(announcement.key) + " failed")));
    return;
  }
  if (announcement.kind == Note::Kind::StopForMismatch) {
    stop(std::make_exception_ptr(std::logic_error(
        announcement.text + ". Every rank must make the engine's collective calls, in the same order.")));
    return;
  }
  Ticket task;
  std::unique_lock lock(mutex_);
  if (announcement.kind == Note::Kind::DropTentative) {
    if (joined_.front()->tentative) { // Its rank waits for it, so it is also the last that was joined.
      joined_.front()->done = true;
      joined_.pop_front();
      --joint_count_;
      progressed_.notify_all();
    }
    return;
  }
  if (announcement.kind == Note::Kind::RunJoint) {
    task = std::move(joined_.front());
    joined_.pop_front();
  } else {
    ++times_run_[announcement.key];
    auto request = asked_.extract(announcement.key);
    task = request ? request.mapped() : std::make_shared<Task>(Task{[&] { callbacks_.serve(announcement.key); }});
  }
  task->begun = true;
  lock.unlock();
  std::exchange(task->work, nullptr)();
  lock.lock();
  task->done = true;
  progressed_.notify_all();
}

void Sequencer::stop(std::exception_ptr failure) {
  const std::scoped_lock lock(mutex_);
  stopped_ = true;
  failure_ = std::move(failure);
  progressed_.notify_all();
}

} // namespace dt::partition
