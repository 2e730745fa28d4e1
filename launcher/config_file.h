#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace dt::launcher {

/// One value of a file, or one flag.
struct Entry {
  /// The key includes the blocks that it stands in: "zero_optimization.offload_param.device".
  std::string key;
  /// The value is empty for null and for an empty block. The items of a list are joined by commas.
  std::string value;
};

using Entries = std::vector<Entry>;

/// The entries are in the file's order. Both throw InputError, with a message that names the file.
[[nodiscard]] Entries read_yaml(const std::filesystem::path& path);
[[nodiscard]] Entries read_json(const std::filesystem::path& path);

/// Returns an empty string if there is no such entry.
[[nodiscard]] std::string value_of(const Entries& entries, std::string_view key);

} // namespace dt::launcher
