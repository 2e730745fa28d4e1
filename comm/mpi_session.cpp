#include "comm/mpi_session.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <utility>

#include "base/environment.h"
#include "comm/backoff.h"

namespace dt::comm {
namespace {

constexpr int kExitTag = 0;
constexpr int kUnknownSize = 0;
constexpr const char* kFinalized = "the program has called MPI_Finalize, and MPI cannot start twice. Call it last.";

/// Returns the number of processes that the launcher says it started.
int launched_size() {
  // SLURM_NTASKS would not do: a batch script has it too, and that is one process.
  return environment_number({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"})
      .value_or(is_set("PMIX_RANK") || is_set("PMI_RANK") ? kUnknownSize : 1);
}

/// Throws where MPI_Init would abort with advice on how to build MPI, or start each process as a job of its own.
void check_launcher(int launched) {
  if (environment_number({"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK", "PMI_SIZE"})) {
    return;
  }
  if (launched > 1) {
    throw std::runtime_error(fmt::format(
        "srun started {} tasks without a way for MPI to join them, so each would train alone. Pass srun --mpi=pmix "
        "(srun --mpi=list shows what it has), or run mpirun in the allocation.",
        launched));
  }
  if (const int workers = environment_number({"WORLD_SIZE"}).value_or(1);
      workers > 1 && is_set("TORCHELASTIC_RUN_ID")) {
    throw std::runtime_error(
        fmt::format("torchrun or accelerate started {0} processes, which MPI cannot join, so each would train alone. "
                    "Use dt_launch --num_processes {0} in its place, or mpirun.",
                    workers));
  }
}

} // namespace

void check_mpi(int code, const char* call) {
  if (code != MPI_SUCCESS) {
    std::array<char, MPI_MAX_ERROR_STRING> text{};
    int length = 0;
    MPI_Error_string(code, text.data(), &length);
    throw std::runtime_error(std::string(call) + " failed: " + text.data());
  }
}

MpiSession* MpiSession::get() {
  static MpiSession* const session = start();
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (session != nullptr && finalized != 0) {
    throw std::runtime_error(kFinalized);
  }
  return session;
}

MpiSession* MpiSession::start() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  const int launched = launched_size();
  if (initialized == 0) {
    check_launcher(launched);
  }
  if (launched == 1 && (initialized == 0 || finalized != 0)) {
    return nullptr;
  }
  if (finalized != 0) {
    throw std::runtime_error(kFinalized);
  }

  int level = MPI_THREAD_SINGLE;
  if (initialized == 0) {
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level), "MPI_Init_thread");
  } else {
    check_mpi(MPI_Query_thread(&level), "MPI_Query_thread");
  }
  int size = 1;
  check_mpi(MPI_Comm_size(MPI_COMM_WORLD, &size), "MPI_Comm_size");
  if (size == 1 && launched > 1) {
    throw std::runtime_error("the launcher started " + std::to_string(launched) +
                             " processes, but MPI sees each one alone. Use the mpirun of the MPI that dt was built "
                             "with, or srun --mpi=pmix.");
  }
  if (size > 1 && level < MPI_THREAD_MULTIPLE) {
    throw std::runtime_error(
        initialized != 0 ? "the program started MPI below the thread level MPI_THREAD_MULTIPLE, which dt needs. "
                           "Ask MPI_Init_thread for that level, or let dt start MPI."
                         : "this MPI library lacks MPI_THREAD_MULTIPLE, which dt needs. Use Open MPI 4 or later.");
  }

  // The session is never destroyed: other threads may still be using it while the process exits.
  static MpiSession* const session = new MpiSession;
  if (initialized == 0) {
    static const pid_t owner = getpid(); // A forked child inherits the handler.
    std::atexit([] {
      if (getpid() == owner) {
        session->finalize();
      }
    });
  }
  return size > 1 ? session : nullptr;
}

MpiSession::MpiSession() {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Comm_idup(MPI_COMM_WORLD, &communicator_, &request), "MPI_Comm_idup");
  int done = 0;
  for (const Backoff backoff; done == 0; backoff.pause()) {
    check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Comm_idup");
  }
  MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
  MPI_Comm_rank(communicator_, &rank_);
  MPI_Comm_size(communicator_, &size_);

  int* largest_tag = nullptr;
  int found = 0;
  MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&largest_tag), &found);
  largest_tag_ = found != 0 ? *largest_tag : 32767; // The standard guarantees this many tags.

  MPI_Comm machine = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(communicator_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &machine),
            "MPI_Comm_split_type");
  int local_size = 0;
  MPI_Comm_size(machine, &local_size);
  local_ranks_.resize(local_size);
  check_mpi(MPI_Allgather(&rank_, 1, MPI_INT, local_ranks_.data(), 1, MPI_INT, machine), "MPI_Allgather");
  MPI_Comm_free(&machine);

  using Host = std::array<char, MPI_MAX_PROCESSOR_NAME>;
  std::vector<Host> hosts(size_);
  ::gethostname(hosts[rank_].data(), sizeof(Host) - 1);
  check_mpi(MPI_Allgather(MPI_IN_PLACE, 0, MPI_CHAR, hosts.data(), sizeof(Host), MPI_CHAR, communicator_),
            "MPI_Allgather");
  for (const Host& host : hosts) {
    hosts_.emplace_back(host.data());
  }
}

std::string MpiSession::name(const std::vector<int>& ranks) const {
  std::string text = fmt::format("rank{} {} of {}", ranks.size() == 1 ? "" : "s", fmt::join(ranks, ", "), size_);
  if (std::cmp_equal(local_ranks_.size(), size_)) {
    return text;
  }
  std::vector<std::string> hosts;
  for (const int rank : ranks) {
    if (std::ranges::count(hosts, hosts_.at(rank)) == 0) {
      hosts.push_back(hosts_[rank]);
    }
  }
  return fmt::format("{} on {}", text, fmt::join(hosts, ", "));
}

int MpiSession::join() {
  const int serial = worlds_made_++;
  if (serial >= (largest_tag_ - 1) / kTagsPerWorld) {
    throw std::runtime_error("this process has made " + std::to_string(serial) +
                             " engines, and MPI has no message tags left for another. Reuse one.");
  }
  sweep();
  ++worlds_alive_;
  return serial;
}

// MPI searches all unread messages at each poll, so those for Worlds that are gone would slow a long run down.
void MpiSession::sweep() {
  constexpr std::size_t kMostRemembered = 64; // A World that ended in failure may have read the last words itself.
  const std::scoped_lock lock(mutex_);
  std::vector<std::byte> bytes;
  MPI_Status status{};
  for (Left& left : left_) {
    while (left.unheard > 0 && take(MPI_ANY_SOURCE, first_tag(left.world), bytes, status)) {
      left.unheard -= bytes.empty() ? 1 : 0;
    }
  }
  std::erase_if(left_, [](const Left& left) { return left.unheard == 0; });
  while (left_.size() > kMostRemembered) {
    left_.pop_front();
  }
}

void MpiSession::leave(int world) noexcept {
  int finalized = 0;
  MPI_Finalized(&finalized);
  try {
    for (int step = 1; step < size_ && finalized == 0; ++step) {
      post((rank_ + step) % size_, first_tag(world), {});
    }
    const std::scoped_lock lock(mutex_);
    left_.push_back({world, size_ - 1});
  } catch (const std::exception&) {
    abandon();
  }
  --worlds_alive_;
}

void MpiSession::post(int to, int tag, std::vector<std::byte> bytes) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(posted_, [](const Posted& posted) { return posted.request == MPI_REQUEST_NULL; });
  Posted& next = posted_.emplace_back(Posted{.bytes = std::move(bytes)});
  check_mpi(MPI_Isend(next.bytes.data(), static_cast<int>(next.bytes.size()), MPI_BYTE, to, tag, communicator_,
                      &next.request),
            "MPI_Isend");
  for (Posted& posted : posted_) {
    int done = 0;
    check_mpi(MPI_Test(&posted.request, &done, MPI_STATUS_IGNORE), "MPI_Isend");
  }
}

bool MpiSession::take(int from, int tag, std::vector<std::byte>& bytes, MPI_Status& status) const {
  int found = 0;
  MPI_Message message = MPI_MESSAGE_NULL;
  // Open MPI looks for a match first and reads its queues afterwards, so one probe misses what has just arrived.
  for (int attempt = 0; attempt < 2 && found == 0; ++attempt) {
    check_mpi(MPI_Improbe(from, tag, communicator_, &found, &message, &status), "MPI_Improbe");
  }
  if (found == 0) {
    return false;
  }
  int count = 0;
  MPI_Get_count(&status, MPI_BYTE, &count);
  bytes.resize(count);
  check_mpi(MPI_Mrecv(bytes.data(), count, MPI_BYTE, &message, MPI_STATUS_IGNORE), "MPI_Mrecv");
  return true;
}

// MPI_Finalize waits for every rank, so each first says whether it will come. Reading up to that last word also
// drains the messages that no World took, as MPI requires.
void MpiSession::finalize() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (finalized != 0) {
    return;
  }
  try {
    leave(join()); // This frees a rank that waits in a World which this one never made.
    const bool coming = worlds_alive_ == 0 && !abandoned_;
    for (int to = 0; to < size_; ++to) {
      post(to, kExitTag, {static_cast<std::byte>(coming)});
    }
    if (!coming) {
      return;
    }
    std::vector<std::byte> bytes;
    MPI_Status status{};
    const Backoff backoff;
    for (int heard = 0; heard < size_;) {
      if (!take(MPI_ANY_SOURCE, MPI_ANY_TAG, bytes, status)) {
        backoff.pause();
      } else if (status.MPI_TAG == kExitTag) {
        if (bytes.at(0) == std::byte{0}) {
          return;
        }
        ++heard;
      }
    }
    for (Posted& posted : posted_) {
      check_mpi(MPI_Wait(&posted.request, MPI_STATUS_IGNORE), "MPI_Wait");
    }
  } catch (const std::exception&) {
    return; // The launcher reports a rank that ends without MPI_Finalize.
  }
  MPI_Comm_free(&communicator_);
  MPI_Finalize();
}

} // namespace dt::comm
