#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace dt::examples {

/// Holds the files that make up a data set's train split. Paths start at its root, and are sorted.
struct Split {
  /// A table is JSON Lines, CSV or parquet. With none, the images themselves are the rows.
  std::vector<std::string> tables;
  /// Holds the images and caption files that may belong to it.
  std::vector<std::string> loose_files;
};

/// Chooses as the `datasets` library does: by the `configs` at the top of `card`, which is the text of README.md, or
/// else by the files' names. Throws InputError with the cause alone.
[[nodiscard]] Split find_train_split(const std::vector<std::string>& all_files, std::string_view card,
                                     const std::string& config_name);

} // namespace dt::examples
