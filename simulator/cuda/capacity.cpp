#include "simulator/cuda/capacity.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "simulator/cuda/settings.h"

namespace dt::stand_in {
namespace {

constexpr int kMostProcesses = 64;

/// A file with a row for each process, which owns it for as long as it holds a lock on the byte of that number.
class Table {
 public:
  Table()
      : file_(settings().log.empty() ? ::memfd_create("cards", MFD_CLOEXEC)
                                     : ::open((settings().log + ".cards").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0644)),
        rows_(static_cast<Rows*>(::mmap(nullptr, sizeof(Rows), PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0))) {
    while (own_ < kMostProcesses && !try_to_own(own_)) {
      ++own_;
    }
    if (own_ == kMostProcesses || rows_ == MAP_FAILED || ::ftruncate(file_, sizeof(Rows)) != 0) {
      std::perror("error: the CUDA stand-in cannot keep its GPUs beside CUDA_STAND_IN_LOG");
      std::_Exit(2);
    }
    for (std::atomic<std::size_t>& bytes : rows_->at(own_)) {
      bytes = 0;
    }
  }

  [[nodiscard]] std::atomic<std::size_t>& own(int card) { return rows_->at(own_).at(card); }

  [[nodiscard]] std::size_t taken(int card) const {
    std::size_t sum = 0;
    for (int row = 0; row < kMostProcesses; ++row) {
      const std::size_t bytes = rows_->at(row).at(card);
      sum += bytes > 0 && (row == own_ || has_owner(row)) ? bytes : 0;
    }
    return sum;
  }

 private:
  using Rows = std::array<std::array<std::atomic<std::size_t>, kMostCards>, kMostProcesses>;

  static flock lock_of(int row) { return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = row, .l_len = 1}; }

  [[nodiscard]] bool try_to_own(int row) const {
    flock lock = lock_of(row);
    return ::fcntl(file_, F_SETLK, &lock) == 0;
  }

  [[nodiscard]] bool has_owner(int row) const {
    flock lock = lock_of(row);
    return ::fcntl(file_, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
  }

  int file_;
  Rows* rows_;
  int own_ = 0;
};

Table& table() {
  static Table only;
  return only;
}

} // namespace

bool take_from_card(int card, std::size_t bytes) {
  if (bytes > settings().memory_bytes && !settings().overcommit) {
    return false;
  }
  table().own(card) += bytes;
  if (table().taken(card) <= settings().memory_bytes || settings().overcommit) {
    return true;
  }
  give_back_to_card(card, bytes);
  return false;
}

void give_back_to_card(int card, std::size_t bytes) {
  table().own(card) -= bytes;
}

std::size_t free_on_card(int card) {
  return settings().memory_bytes - std::min(table().taken(card), settings().memory_bytes);
}

} // namespace dt::stand_in
