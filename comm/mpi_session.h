#pragma once

#include <mpi.h>

#include <atomic>
#include <cstddef>
#include <deque>
#include <mutex>
#include <string>
#include <vector>

namespace dt::comm {

/// Throws, with MPI's own words, unless `code` is MPI_SUCCESS.
void check_mpi(int code, const char* call);

/// The process's one use of MPI: a private copy of MPI_COMM_WORLD, on which each World has tags of its own.
///
/// A communicator for each World would have to be freed with messages still on their way to it, and Open MPI hands
/// those to the next communicator that gets its number.
class MpiSession {
 public:
  static constexpr int kTagsPerWorld = 3;
  static constexpr int kPulseTag = 1; // Only the watchdog uses this tag.
  [[nodiscard]] static int first_tag(int world) { return 2 + world * kTagsPerWorld; }

  /// Returns null in a job of one process. The first call is collective. The session lasts until the process ends.
  [[nodiscard]] static MpiSession* get();

  [[nodiscard]] MPI_Comm communicator() const { return communicator_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const std::vector<int>& local_ranks() const { return local_ranks_; }
  /// See World::name.
  [[nodiscard]] std::string name(const std::vector<int>& ranks) const;

  /// Counts a new World, and returns its number.
  [[nodiscard]] int join();
  /// Also tells the other ranks, by an empty message on the World's first tag.
  void leave(int world) noexcept;
  void abandon() { abandoned_ = true; }

  /// Sends without waiting. The session keeps the bytes for as long as MPI needs them, which may outlast the World.
  void post(int to, int tag, std::vector<std::byte> bytes);

  /// Takes the next message with this source and tag, if there is one. Either may be a wildcard.
  [[nodiscard]] bool take(int from, int tag, std::vector<std::byte>& bytes, MPI_Status& status) const;

 private:
  struct Posted {
    MPI_Request request = MPI_REQUEST_NULL;
    std::vector<std::byte> bytes;
  };

  /// A World that this rank has left, and the ranks whose word that they have too is still to come.
  struct Left {
    int world = 0;
    int unheard = 0;
  };

  MpiSession();
  static MpiSession* start();
  void sweep();
  void finalize();

  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 1;
  int largest_tag_ = 0;
  std::vector<int> local_ranks_;
  std::vector<std::string> hosts_;
  std::atomic<int> worlds_made_ = 0;
  std::atomic<int> worlds_alive_ = 0;
  std::atomic<bool> abandoned_ = false;
  std::mutex mutex_;
  std::vector<Posted> posted_; // The mutex guards this list.
  std::deque<Left> left_;      // The mutex guards this queue.
};

} // namespace dt::comm
