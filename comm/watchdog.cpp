#include "comm/watchdog.h"

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "comm/mpi_session.h"

namespace dt::comm {
namespace {

using namespace std::chrono_literals;
using Duration = std::chrono::milliseconds;

constexpr Duration kTick = 200ms;
/// A rank that has been silent this long gets no more pulses, which would only pile up.
constexpr Duration kUnresponsive = 5s;
/// The launcher knows the signal or the status of a dead rank, so it gets this long to say so and end the job.
constexpr Duration kLaunchersTurn = 5s;
/// A process that the kernel kills may take a while to give back its memory and end.
constexpr Duration kSlowestDeath = 60s;
/// Ranks speak of rank 0's silence one after the other, so that the first who can is the only one.
constexpr Duration kTurn = 2s;
constexpr int kMostTurns = 8;
constexpr const char* kIfOnlySlow = "If it was only slow, raise --stall_timeout, or pass 0 to wait for ever.";

std::atomic<bool> progressed = false;

/// Returns the number after `key` in a file of the kernel's, or 0.
std::int64_t counter_in(const char* file, std::string_view key) {
  std::ifstream lines(file);
  std::string name;
  for (std::int64_t value = 0; lines >> name >> value;) {
    if (name == key) {
      return value;
    }
  }
  return 0;
}

/// It counts whole MiB, so that a loop which only writes a log does not pass for work.
std::int64_t storage_traffic() {
  return (counter_in("/proc/self/io", "read_bytes:") + counter_in("/proc/self/io", "write_bytes:")) >> 20;
}

/// The kernel counts the kills within a cgroup too.
std::int64_t kills_for_memory() {
  return counter_in("/proc/vmstat", "oom_kill");
}

/// Ranks in containers of their own cannot see each other's processes.
std::uint64_t process_namespace() {
  struct stat status{};
  return ::stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

/// It avoids stdio, whose lock a stalled thread may hold.
void print_error(const std::string& message) {
  const std::string line = "error: " + message + "\n";
  std::ignore = ::write(STDERR_FILENO, line.data(), line.size());
}

/// A pulse is followed on the wire by the place where the sender waits, if it does.
struct Pulse {
  enum class Kind : std::uint8_t { Alive, Leaving, EndTheJob };
  Kind kind = Kind::Alive;
  bool progressed = false;
  pid_t process = ::getpid();
  std::uint64_t process_namespace = 0;
};

struct Peer {
  bool watched = true;
  Duration silence{};
  std::string waits_at;
  pid_t process = 0; // It is 0 unless this process can see the peer's.

  [[nodiscard]] bool is_dead() const { return watched && process != 0 && ::kill(process, 0) != 0 && errno == ESRCH; }
};

/// See Note [Stalls].
class Monitor {
 public:
  /// The monitor is never destroyed: its thread may still run while the process exits.
  static Monitor& get() {
    static auto* const monitor = new Monitor;
    return *monitor;
  }

  std::list<std::string>::iterator begin_wait(std::string place) {
    const std::scoped_lock lock(mutex_);
    return waits_.insert(waits_.end(), std::move(place));
  }

  void end_wait(std::list<std::string>::iterator entry) {
    const std::scoped_lock lock(mutex_);
    waits_.erase(entry);
  }

  void hold(std::chrono::seconds timeout) {
    const std::scoped_lock lock(holders_mutex_);
    timeout_ = timeout;
    if (holders_++ == 0) {
      session_ = MpiSession::get();
      peers_.resize(session_->size());
      for (Peer& peer : peers_) {
        peer = {.process = peer.process};
      }
      idle_ = {};
      thread_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
    }
  }

  void release() {
    const std::scoped_lock lock(holders_mutex_);
    if (--holders_ == 0) {
      thread_ = {};
    }
  }

 private:
  struct Death {
    int rank = 0;
    bool mine_to_tell = false;
    Duration since{};
  };

  void watch(const std::stop_token& stop) {
    try {
      tell_all(Pulse::Kind::Alive);
      while (rest(stop)) {
        listen();
        beat();
        look_for_a_death();
        if (timeout_.load() > 0s && !death_) {
          look_for_a_stall(timeout_);
        }
      }
      listen();
      tell_all(Pulse::Kind::Leaving);
    } catch (const std::exception& error) {
      end_job(
          fmt::format("{}: lost contact with the other ranks: {}", session_->name({session_->rank()}), error.what()));
    }
  }

  /// Returns false when it is time to stop.
  bool rest(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    alarm_.wait_for(lock, stop, kTick, [] { return false; });
    peers_[session_->rank()].waits_at = waits_.empty() ? "" : waits_.back();
    return !stop.stop_requested();
  }

  void tell(int rank, Pulse::Kind kind, bool worked = false) {
    const Pulse pulse{.kind = kind, .progressed = worked, .process_namespace = namespace_};
    const auto place = std::as_bytes(std::span(peers_[session_->rank()].waits_at));
    std::vector<std::byte> bytes(sizeof pulse + place.size());
    std::memcpy(bytes.data(), &pulse, sizeof pulse);
    std::ranges::copy(place, bytes.begin() + sizeof pulse);
    session_->post(rank, MpiSession::kPulseTag, std::move(bytes));
  }

  /// Tells the ranks that watch this one. On other machines only rank 0 does, or all if this is rank 0.
  void tell_all(Pulse::Kind kind) {
    for (int rank = 0; rank < session_->size(); ++rank) {
      if (rank != session_->rank() && (exchanges_pulses(rank) || is_local(rank) || kind == Pulse::Kind::EndTheJob)) {
        tell(rank, kind);
      }
    }
  }

  [[nodiscard]] bool exchanges_pulses(int rank) const { return (rank == 0) != (session_->rank() == 0); }
  [[nodiscard]] bool is_local(int rank) const { return std::ranges::binary_search(session_->local_ranks(), rank); }

  void listen() {
    std::vector<std::byte> bytes;
    for (MPI_Status status{}; session_->take(MPI_ANY_SOURCE, MpiSession::kPulseTag, bytes, status);) {
      Pulse pulse;
      std::memcpy(&pulse, bytes.data(), sizeof pulse);
      if (pulse.kind == Pulse::Kind::EndTheJob) {
        std::_Exit(EXIT_FAILURE);
      }
      const bool visible = is_local(status.MPI_SOURCE) && namespace_ != 0 && pulse.process_namespace == namespace_;
      peers_[status.MPI_SOURCE] = {
          .watched = pulse.kind == Pulse::Kind::Alive,
          .waits_at = {reinterpret_cast<const char*>(bytes.data()) + sizeof pulse, bytes.size() - sizeof pulse},
          .process = visible ? pulse.process : 0};
      idle_ = pulse.progressed ? Duration() : idle_;
    }
  }

  void beat() {
    const std::int64_t traffic = storage_traffic();
    const bool moved_data = std::exchange(traffic_, traffic) != traffic;
    const bool worked = progressed.exchange(false) || moved_data;
    const bool awaited = std::ranges::any_of(peers_, [](const Peer& peer) { return !peer.waits_at.empty(); });
    idle_ = worked || !awaited ? Duration() : idle_ + kTick;
    for (int rank = 0; rank < session_->size(); ++rank) {
      if (Peer& peer = peers_[rank]; exchanges_pulses(rank) && peer.watched) {
        peer.silence += kTick;
        if (peer.silence < kUnresponsive) {
          tell(rank, Pulse::Kind::Alive, worked);
        }
      }
    }
  }

  // Only the first death counts: later ones are the launcher's doing.
  void look_for_a_death() {
    const std::int64_t kills = kills_for_memory();
    since_kill_ = std::exchange(kills_, kills) != kills ? Duration() : since_kill_ + kTick;
    const bool for_memory = since_kill_ < kSlowestDeath;
    if (death_) {
      death_->since += kTick;
      if (death_->since > kLaunchersTurn + (death_->mine_to_tell ? 0s : kTurn)) {
        end_job(session_->name({death_->rank}) + ": its process has died, and the launcher has not ended the job.");
      }
      return;
    }
    const std::vector<int>& local = session_->local_ranks();
    const auto dead = std::ranges::find_if(local, [&](int rank) { return peers_[rank].is_dead(); });
    if (dead == local.end()) {
      return;
    }
    const int survivor = *std::ranges::find_if(local, [&](int rank) { return !peers_[rank].is_dead(); });
    death_ = {*dead, survivor == session_->rank()};
    if (for_memory && death_->mine_to_tell) { // No launcher knows this.
      print_error(session_->name({*dead}) +
                  ": died as the kernel killed a process for lack of host memory. Stop other programs on that machine, "
                  "or pass a lower --host_memory.");
    }
  }

  void look_for_a_stall(std::chrono::seconds timeout) {
    const int own = session_->rank();
    const bool stalled = own == 0 && idle_ > timeout;
    // A rank that fell silent just after the last work was done still explains the stall.
    const Duration limit = stalled ? Duration(timeout) / 2 : timeout + std::clamp(own - 1, 0, kMostTurns) * kTurn;
    if (const auto silent = ranks_where([&](const Peer& peer) { return peer.silence > limit; }); !silent.empty()) {
      end_job(fmt::format(
          "{}: stalled, with no sign of life. The process is stopped or swapped out, or its machine cannot be reached. "
          "The job ends after --stall_timeout, which is {} s.",
          session_->name(silent), timeout.count()));
    }
    if (!stalled) {
      return;
    }
    const auto blocked = ranks_where([](const Peer& peer) { return !peer.waits_at.empty(); });
    const auto busy = ranks_where([](const Peer& peer) { return peer.waits_at.empty(); });
    if (!busy.empty()) {
      end_job(fmt::format("{}: stalled, with no progress in {} s, while rank {} waited at {}. {}", session_->name(busy),
                          timeout.count(), blocked.front(), peers_[blocked.front()].waits_at, kIfOnlySlow));
    }
    std::string places;
    for (const int rank : blocked) {
      if (rank == 0 || peers_[rank].waits_at != peers_[0].waits_at) {
        places += fmt::format("rank {} at {}, ", rank, peers_[rank].waits_at);
      }
    }
    end_job(fmt::format(
        "the ranks have stalled, waiting for each other for {} s: {}and any others where rank 0 is. Check that all "
        "make the same collective calls, and that the network between them works.",
        timeout.count(), places));
  }

  template <class Condition>
  [[nodiscard]] std::vector<int> ranks_where(Condition holds) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < session_->size(); ++rank) {
      if (holds(peers_[rank])) {
        ranks.push_back(rank);
      }
    }
    return ranks;
  }

  /// Nothing unwinds: the program's threads are blocked or lost, and would not notice an exception.
  [[noreturn]] void end_job(const std::string& message) {
    print_error(message);
    ::alarm(5); // This ends the process if MPI blocks.
    try {
      tell_all(Pulse::Kind::EndTheJob);
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): the launcher ends those that cannot be told.
    }
    // mpirun kills the rest once a rank has failed. Slurm does so only if asked, and a stopped rank cannot end itself.
    if (std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr) {
      MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    }
    std::_Exit(EXIT_FAILURE);
  }

  std::mutex mutex_;
  std::condition_variable_any alarm_;
  std::list<std::string> waits_; // The mutex guards it.
  std::atomic<std::chrono::seconds> timeout_;

  std::mutex holders_mutex_;
  int holders_ = 0;
  std::jthread thread_;

  // Only the thread uses these while it runs.
  MpiSession* session_ = nullptr;
  std::uint64_t namespace_ = process_namespace();
  std::vector<Peer> peers_;
  Duration idle_{}; // Some rank has waited this long while none has worked. Only rank 0 knows.
  std::int64_t traffic_ = 0;
  std::int64_t kills_ = kills_for_memory();
  Duration since_kill_ = kSlowestDeath;
  std::optional<Death> death_;
};

} // namespace

void note_progress() noexcept {
  progressed.store(true, std::memory_order_relaxed);
}

Waiting::Waiting(std::string place) : entry_(Monitor::get().begin_wait(std::move(place))) {}

Waiting::~Waiting() {
  Monitor::get().end_wait(entry_);
}

Watchdog::Watchdog(const World& world, std::chrono::seconds timeout) : active_(world.has_peers()) {
  if (active_) {
    Monitor::get().hold(timeout);
  }
}

Watchdog::~Watchdog() {
  if (active_) {
    Monitor::get().release();
  }
}

} // namespace dt::comm
