#include <dt/run.h>

#include <c10/util/Exception.h>
#include <dt/config.h>
#include <dt/errors.h>
#include <dt/rehearsal.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <sstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "comm/watchdog.h"
#include "comm/world.h"
#include "runtime/job/memory_note.h"

// Note [One verdict]
// A thread on each rank watches the job while the body runs. Each rank tells rank 0 how its body ended. Rank 0 alone
// prints and picks the status, once all have ended or a few seconds after a failure, so no timing can print a message
// twice or end two ranks differently. A rank whose body is still running then exits on the spot.

namespace dt {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// How long the other ranks get to fail too, or to unwind.
constexpr auto kGrace = 3s;
/// How long a rank that is known to have failed gets to say why. It may have much memory to free first.
constexpr auto kGraceForCause = 20s;
/// How long a failed rank waits for rank 0 before it speaks for itself.
constexpr auto kPatience = 30s;

/// The shell's convention: this plus a signal's number.
constexpr int kSignalled = 128;

struct Outcome {
  int status = 0;
  bool is_cause = false; // It failed, and not merely because another rank did.
  std::string message;
  int last_world = 0;

  /// Other ranks may still have work to finish after one that was interrupted, as after one that succeeded.
  [[nodiscard]] bool failed() const { return status != 0 && status < kSignalled; }

  [[nodiscard]] std::vector<std::int64_t> encode() const {
    std::vector<std::int64_t> words{status, static_cast<std::int64_t>(is_cause), last_world};
    words.insert(words.end(), message.begin(), message.end());
    return words;
  }

  static Outcome decode(const std::vector<std::int64_t>& words) {
    return {static_cast<int>(words.at(0)), words.at(1) != 0, std::string(words.begin() + 3, words.end()),
            static_cast<int>(words.at(2))};
  }
};

Outcome attempt(const std::function<void()>& body) {
  try {
    body();
    return {};
  } catch (const comm::PeerFailure& error) {
    return {1, false, error.what()};
  } catch (const Interrupted& error) {
    return {kSignalled + error.signal(), true, error.what()};
  } catch (const Failure& error) {
    return {error.status(), true, error.what()};
  } catch (const InputError& error) {
    return {2, true, error.what()};
  } catch (const c10::OutOfMemoryError& error) {
    const std::string message = error.what_without_backtrace();
    const std::string note = std::exchange(memory_note(), {});
    const bool explained = note.empty() || message.find("dt holds") != std::string::npos;
    return {3, true, explained ? message : message + "\n" + note};
  } catch (const c10::Error& error) {
    return {1, true, error.what_without_backtrace()};
  } catch (const std::exception& error) {
    return {1, true, error.what()};
  } catch (...) {
    return {1, true, "the program threw something that is not a std::exception"};
  }
}

/// Errors quote the words of a command line, and a Hub token that follows the wrong flag is one of them.
std::string without_tokens(std::string text) {
  constexpr std::string_view kStart = "hf_";
  constexpr std::size_t kShortest = 30;
  for (auto first = text.find(kStart); first != std::string::npos; first = text.find(kStart, first + 1)) {
    const auto begin = text.begin() + static_cast<std::ptrdiff_t>(first + kStart.size());
    const auto end = std::find_if(begin, text.end(), [](unsigned char letter) { return std::isalnum(letter) == 0; });
    if (std::cmp_greater_equal(end - begin, kShortest)) {
      text.replace(begin, end, "[hidden]");
    }
  }
  return text;
}

/// `who` is empty where all ranks share the message.
void print(int status, const std::string& who, const std::string& message) {
  std::string line = (status > kSignalled ? "" : "error: ") + (who.empty() ? "" : who + ": ") + without_tokens(message);
  if (!line.ends_with('\n')) {
    line += '\n';
  }
  std::fflush(stdout);
  std::fwrite(line.data(), 1, line.size(), stderr);
  std::fflush(stderr);
}

int report_alone(const Outcome& outcome, const std::string& who = "") {
  if (outcome.status != 0) {
    print(outcome.status, who, outcome.message);
  }
  return outcome.status;
}

/// Prints each distinct cause once, and returns the status of the lowest rank that has one.
int report(const comm::World& world, const std::vector<Outcome>& by_rank) {
  const bool cause_known = std::ranges::any_of(by_rank, &Outcome::is_cause);
  std::vector<std::pair<std::string, std::vector<int>>> groups;
  int status = 0;
  for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
    const Outcome& outcome = by_rank[rank];
    if (outcome.status == 0 || outcome.is_cause != cause_known) {
      continue;
    }
    status = status != 0 ? status : outcome.status;
    // A message that starts with its rank may still be one that others share.
    const std::string own_name = "rank " + std::to_string(rank) + " of " + std::to_string(by_rank.size()) + ": ";
    const std::string message = outcome.message.substr(outcome.message.starts_with(own_name) ? own_name.size() : 0);
    auto group = std::ranges::find(groups, message, [](const auto& entry) { return entry.first; });
    if (group == groups.end()) {
      group = groups.insert(group, {message, {}});
    }
    group->second.push_back(static_cast<int>(rank));
  }
  for (const auto& [message, ranks] : groups) {
    print(by_rank[ranks.front()].status, ranks.size() < by_rank.size() ? world.name(ranks) : "", message);
  }
  return status;
}

/// See Note [One verdict].
class Watch {
 public:
  explicit Watch(comm::World& world) : world_(world), outcomes_(world.size()), thread_([this] { watch(); }) {}

  /// Waits for the job's status.
  int finish(Outcome outcome) {
    // Leaving one more World releases any rank that waits for this one in a World that the body never got to.
    outcome.last_world = comm::World().number();
    std::optional<comm::Waiting> waiting;
    if (!outcome.failed()) {
      waiting.emplace("the end of the program");
    }
    {
      const std::scoped_lock lock(mutex_);
      own_ = std::move(outcome);
    }
    body_ended_.notify_one();
    thread_.join();
    // The bodies may have made different numbers of Worlds. Catch up, so that later ones pair up again.
    while (comm::World().number() <= last_world_) {
    }
    return status_;
  }

 private:
  void watch() {
    std::optional<int> verdict;
    std::unique_lock lock(mutex_);
    const Outcome own_failure = attempt([&] {
      while (!(verdict = step())) {
        body_ended_.wait_for(lock, own_ ? 5ms : 100ms);
      }
    });
    if (!verdict) {
      verdict = speak_alone(own_ && own_->status != 0 ? *own_ : own_failure);
    }
    status_ = *verdict;
    if (!own_) {
      std::fflush(stdout);
      std::_Exit(status_); // Static destructors would run under the body's feet.
    }
  }

  std::optional<int> step() {
    if (own_ && !told_at_) {
      world_.send(0, own_->encode());
      told_at_ = Clock::now();
    }
    if (world_.rank() == 0) {
      return judge();
    }
    if (const auto message = world_.poll()) {
      last_world_ = static_cast<int>(message->words.at(1));
      return static_cast<int>(message->words.at(0));
    }
    if (own_ && told_at_ && own_->failed() && Clock::now() > *told_at_ + kPatience) {
      return speak_alone(*own_);
    }
    return std::nullopt;
  }

  std::optional<int> judge() {
    while (const auto message = world_.poll()) {
      const Outcome& outcome = outcomes_.at(message->from) = Outcome::decode(message->words);
      ++ended_;
      last_world_ = std::max(last_world_, outcome.last_world);
      if (outcome.failed()) {
        deadline_ = std::min(deadline_, Clock::now() + (outcome.is_cause ? kGrace : kGraceForCause));
      }
    }
    if (ended_ < world_.size() && Clock::now() < deadline_) {
      return std::nullopt;
    }
    const int status = report(world_, outcomes_);
    for (int rank = 1; rank < world_.size(); ++rank) {
      world_.send(rank, std::vector<std::int64_t>{status, last_world_});
    }
    if (ended_ < world_.size()) {
      world_.abandon();
    }
    return status;
  }

  int speak_alone(const Outcome& outcome) {
    world_.abandon();
    return report_alone(outcome, world_.name({world_.rank()}));
  }

  comm::World& world_; // Only the watching thread uses it.
  std::mutex mutex_;
  std::condition_variable body_ended_;
  std::optional<Outcome> own_; // Guarded by mutex_.
  std::optional<Clock::time_point> told_at_;
  int status_ = 0;
  int last_world_ = 0; // Every rank uses these members.

  // Only rank 0 uses these members. A rank that has not ended counts as one that succeeded.
  std::vector<Outcome> outcomes_;
  int ended_ = 0;
  Clock::time_point deadline_ = Clock::time_point::max();

  std::thread thread_; // The thread is last, since it starts at once.
};

/// Names a rank that calls exit() in the body. A launcher would say little, and might take a status of 0 for success.
class ExitTrap {
 public:
  explicit ExitTrap(const comm::World& world) : who_(world.name({world.rank()})), outer_(armed().exchange(this)) {
    [[maybe_unused]] static const int registered = ::on_exit(spring, nullptr);
  }
  ~ExitTrap() { armed() = outer_; }
  ExitTrap(const ExitTrap&) = delete;
  ExitTrap& operator=(const ExitTrap&) = delete;

 private:
  static std::atomic<const ExitTrap*>& armed() {
    static std::atomic<const ExitTrap*> trap = nullptr;
    return trap;
  }

  static void spring(int status, void* /*unused*/) {
    const ExitTrap* trap = armed();
    if (trap != nullptr && trap->process_ == ::getpid()) { // A forked child inherits the handler.
      print(1, trap->who_, "the program called exit(" + std::to_string(status) + ") in the middle of the job");
      std::fflush(nullptr);
      std::_Exit(status != 0 ? status : 1);
    }
  }

  std::string who_;
  pid_t process_ = ::getpid();
  const ExitTrap* outer_;
};

std::chrono::seconds stall_timeout() {
  try {
    return std::chrono::seconds(Config::from_environment().stall_timeout);
  } catch (const InputError&) { // The body meets the same error, and reports it.
    return std::chrono::seconds(Config().stall_timeout);
  }
}

/// MPI's start waits for every rank for ever, and until it is over no rank can ask which one is missing.
void limit_the_start(const std::stop_token& started, std::chrono::seconds timeout) {
  constexpr auto kLeast = 60s; // A short timeout is meant for steps, not for loading libraries from a cold disk.
  const auto limit = std::max(timeout, kLeast);
  std::mutex mutex;
  std::condition_variable_any alarm;
  std::unique_lock lock(mutex);
  // Second by second, so that a suspension counts as one.
  for (auto waited = 0s; !started.stop_requested(); waited += 1s) {
    if (timeout > 0s && waited >= limit) {
      print(1, "",
            "the ranks have not met in " + std::to_string(limit.count()) +
                " s: one has stalled while starting, or the machines cannot reach each other. Check the firewall, and "
                "name the network with mpirun --mca btl_tcp_if_include.");
      std::_Exit(1);
    }
    alarm.wait_for(lock, started, 1s, [] { return false; });
  }
}

/// mpirun passes its environment to the ranks of its own machine only. The others take what they lack from rank 0.
void share_variables(comm::World& world) {
  if (world.local_size() == world.size()) {
    return;
  }
  // No tokens or keys: MPI's messages are not encrypted.
  constexpr auto kShared =
      std::to_array<std::string_view>({"DT_", "NCCL_", "HF_HOME=", "HF_HUB_CACHE=", "HF_HUB_OFFLINE=", "WANDB_MODE="});
  std::string own;
  for (char** entry = environ; world.rank() == 0 && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (std::ranges::any_of(kShared, [&](std::string_view start) { return text.starts_with(start); })) {
      own.append(text).push_back('\0');
    }
  }
  std::istringstream entries(world.all_gather_text(own).front());
  for (std::string name, value; std::getline(entries, name, '=') && std::getline(entries, value, '\0');) {
    ::setenv(name.c_str(), value.c_str(), /*replace=*/0);
  }
}

} // namespace

int run(const std::function<void()>& body) {
  if (rehearsing()) {
    return report_alone(attempt(body));
  }
  // Made before the body's own, so that it exists on every rank wherever the body fails.
  std::optional<comm::World> world;
  const Outcome start = attempt([&] {
    const std::jthread limit(limit_the_start, stall_timeout());
    world.emplace();
    share_variables(*world);
  });
  if (start.status != 0) {
    return report_alone(start);
  }
  if (world->size() == 1) {
    return report_alone(attempt(body));
  }
  const comm::Watchdog watchdog(*world, stall_timeout());
  const ExitTrap trap(*world);
  Watch watch(*world);
  return watch.finish(attempt(body));
}

void report_progress() noexcept {
  comm::note_progress();
}

} // namespace dt
