#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>

#include "runtime/vocabulary.h"

namespace dt::runtime {

/// Writes all ranks' timelines of the first steps to one file, on rank 0. With an empty path it does nothing.
class TraceFile {
 public:
  /// Throws InputError if the file cannot be written.
  TraceFile(const RankContext& rank, std::filesystem::path path);

  // All three are collective.
  void before_backward();
  void after_step();
  void finish();

 private:
  enum class Phase : std::uint8_t { Waiting, Recording, Done };

  RankContext rank_;
  std::filesystem::path path_;
  std::ofstream file_;
  Phase phase_;
  int steps_ = 0;
};

} // namespace dt::runtime
