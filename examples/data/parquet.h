#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace dt::examples {

/// A parquet file, as dt_parquet unpacks it.
struct Unpacked {
  /// This file is JSON Lines. An embedded image is {"offset": N, "size": N}, and a column that was not asked for is
  /// null.
  std::filesystem::path rows;
  /// This file holds the embedded images, one after another.
  std::filesystem::path images;
  /// It says why the file could not be unpacked, and is empty if it was.
  std::string fault;
};

/// Parquet is read a page at a time, and a page may hold a thousand images, so they are copied once to where each can
/// be read alone. Processes that call this together share the work. A rehearsal takes what is there already.
[[nodiscard]] std::vector<Unpacked> unpack_parquet(const std::vector<std::filesystem::path>& files,
                                                   const std::vector<std::string>& columns,
                                                   const std::filesystem::path& cache_dir);

} // namespace dt::examples
