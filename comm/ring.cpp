#include "comm/ring.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <ctime>
#include <limits>
#include <optional>
#include <string>

#include "comm/backoff.h"
#include "comm/sharing.h"
#include "comm/watchdog.h"

namespace dt::comm {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kLine = 64;
constexpr std::uint64_t kSlots = 4;
/// A round takes about this long. A rank that is later than this has lost its core, and going to sleep costs as much.
constexpr auto kEager = 50us;
/// A sleeper wakes this often to look at what no other rank can announce, such as this one giving up.
constexpr timespec kNap{.tv_sec = 0, .tv_nsec = 10'000'000};

} // namespace

// The zeros of a new file are these types' first values.
struct alignas(kLine) Ring::Bell {
  std::atomic<std::uint32_t> rung; // It is a futex, since std::atomic::wait does not reach other processes.
  std::atomic<std::uint32_t> sleepers;
};

struct alignas(kLine) Ring::Counts {
  std::atomic<std::uint64_t> posted;
  std::atomic<std::uint64_t> taken;
  std::atomic<bool> left;
};

Ring::Ring(World& world, std::size_t slot_bytes)
    : world_(world),
      run_bytes_(std::max<std::size_t>(slot_bytes / (world.size() - 1) / kLine, 1) * kLine),
      slot_bytes_(run_bytes_ * (world.size() - 1)),
      runs_(world.size()) {
  static_assert(std::atomic<std::uint64_t>::is_always_lock_free, "a lock would be each process's own");
}

std::unique_ptr<Ring> Ring::open(World& world, std::size_t slot_bytes) {
  if (world.local_size() != world.size()) {
    return nullptr;
  }
  std::unique_ptr<Ring> ring(new Ring(world, slot_bytes));
  const std::size_t bytes = ring->total_bytes();
  if (const auto file = share_on_machine(world, static_cast<std::int64_t>(bytes))) {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file->descriptor(), 0);
    if (memory != MAP_FAILED) {
      madvise(memory, bytes, MADV_DONTFORK);
      ring->memory_ = static_cast<std::byte*>(memory);
    }
  }
  double unmapped = ring->memory_ == nullptr ? 1 : 0;
  world.all_reduce({&unmapped, 1}, Combine::Max);
  return unmapped == 0 ? std::move(ring) : nullptr;
}

Ring::~Ring() {
  if (memory_ != nullptr) {
    leave();
    munmap(memory_, total_bytes());
  }
}

std::size_t Ring::outboxes_offset() const {
  return sizeof(Bell) + (runs_.size() * sizeof(Counts));
}

std::size_t Ring::total_bytes() const {
  return outboxes_offset() + (runs_.size() * kSlots * slot_bytes_);
}

Ring::Bell& Ring::bell() const {
  return *reinterpret_cast<Bell*>(memory_);
}

Ring::Counts& Ring::counts(int rank) const {
  return reinterpret_cast<Counts*>(memory_ + sizeof(Bell))[rank];
}

std::byte* Ring::slot(int rank, std::uint64_t round) const {
  return memory_ + outboxes_offset() + (((rank * kSlots) + (round % kSlots)) * slot_bytes_);
}

void Ring::circulate(World::Transfer transfer, std::size_t bytes, const Fill& fill, const Take& take) {
  const int rank = world_.rank();
  const int ranks = world_.size();
  const bool same_for_all = transfer == World::Transfer::Gather;
  const std::size_t longest = same_for_all ? slot_bytes_ : run_bytes_;
  const auto place = [&](int from, int to) { return same_for_all ? 0 : (to > from ? to - 1 : to) * run_bytes_; };
  Counts& own = counts(rank);
  const std::uint64_t first = own.taken;
  const std::uint64_t end = first + ((bytes + longest - 1) / longest);
  try {
    world_.agree(transfer, bytes);
    while (own.taken < end) {
      await_turn(end);
      // Posting comes first: it is what the others wait for, and a round is taken only after it was posted.
      if (may_post(end)) {
        const std::size_t offset = (own.posted - first) * longest;
        for (int step = 1; step < (same_for_all ? 2 : ranks); ++step) {
          const int to = (rank + step) % ranks;
          fill(to, offset, {slot(rank, own.posted) + place(rank, to), std::min(longest, bytes - offset)});
        }
        ++own.posted;
      } else {
        const std::size_t offset = (own.taken - first) * longest;
        for (int from = 0; from < ranks; ++from) {
          runs_[from] = from == rank ? nullptr : slot(from, own.taken) + place(from, rank);
        }
        take(offset, std::min(longest, bytes - offset), runs_);
        ++own.taken;
      }
      wake_others();
      note_progress();
    }
  } catch (...) {
    leave();
    throw;
  }
}

bool Ring::may_post(std::uint64_t end) const {
  const std::uint64_t round = counts(world_.rank()).posted;
  bool may = round < end;
  for (int rank = 0; may && rank < world_.size(); ++rank) {
    may = counts(rank).taken + kSlots > round;
  }
  return may;
}

bool Ring::may_take() const {
  const std::uint64_t round = counts(world_.rank()).taken;
  bool may = true;
  for (int rank = 0; may && rank < world_.size(); ++rank) {
    may = counts(rank).posted > round;
  }
  return may;
}

// No wake-up is lost: a sleeper is counted before its last look, and a waker looks for sleepers after its change.
void Ring::await_turn(std::uint64_t end) const {
  const auto may_go_on = [&] { return may_post(end) || may_take(); };
  std::optional<Waiting> waiting;
  for (const Backoff backoff; !may_go_on();) {
    if (backoff.waited() < kEager) {
      continue;
    }
    for (int rank = 0; rank < world_.size(); ++rank) {
      if (counts(rank).left && counts(rank).taken < end) {
        throw PeerFailure("rank " + std::to_string(rank) + " left in the middle of a transfer");
      }
    }
    world_.attend();
    if (!waiting && backoff.waited() > kNotableWait) {
      waiting.emplace("a transfer through shared memory");
    }
    const std::uint32_t rung = bell().rung;
    ++bell().sleepers;
    if (!may_go_on()) {
      syscall(SYS_futex, &bell().rung, FUTEX_WAIT, rung, &kNap);
    }
    --bell().sleepers;
  }
}

void Ring::wake_others() const {
  if (bell().sleepers > 0) {
    ++bell().rung;
    syscall(SYS_futex, &bell().rung, FUTEX_WAKE, std::numeric_limits<int>::max());
  }
}

void Ring::leave() const {
  counts(world_.rank()).left = true;
  wake_others();
}

} // namespace dt::comm
