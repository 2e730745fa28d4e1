#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "offload/direct_file.h"
#include "offload/io_pool.h"
#include "offload/memory.h"

namespace dt::offload {

/// Room on a disk, which starts as zeros. The file has no name, so it is gone however the process ends.
class ScratchFile {
 public:
  struct Options {
    /// Made if it is missing.
    std::filesystem::path folder;
    /// The file's size is their sum.
    Holdings holdings;
    /// See IoPool.
    std::int64_t usual_bytes = 0;
  };
  /// A contiguous CPU tensor, and where its bytes lie in the file.
  struct Extent {
    std::int64_t offset = 0;
    at::Tensor values;
  };

  /// Takes all the room at once. Throws c10::OutOfMemoryError if there is too little, and std::system_error if the
  /// folder cannot be written.
  ScratchFile(Memory& memory, const Options& options);

  /// Both return when the work is done, and any thread may call them. Nothing else may use a block that is being
  /// written. Extents that are not aligned to blocks, in the file and in memory, cost a copy.
  void read(std::span<const Extent> extents) { transfer(extents, false); }
  void write(std::span<const Extent> extents) { transfer(extents, true); }

 private:
  void take_room(int descriptor, const std::filesystem::path& folder, std::int64_t bytes);
  void transfer(std::span<const Extent> extents, bool writing);
  void move_piece(std::int64_t offset, std::span<std::byte> data, bool writing, std::byte* buffer) const;

  Memory& memory_;
  std::optional<DirectFile> file_;
  std::vector<Ledger::Entry> entries_;
  IoPool pool_;
};

} // namespace dt::offload
