#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace dt::launcher {

/// One value of a file, or one flag.
struct Entry {
  /// With the blocks that it stands in: "zero_optimization.offload_param.device".
  std::string key;
  /// Empty for null and for an empty block. The items of a list are joined by commas.
  std::string value;
};

using Entries = std::vector<Entry>;

/// In the file's order. Both throw InputError, with a message that names the file.
[[nodiscard]] Entries read_yaml(const std::filesystem::path& path);
[[nodiscard]] Entries read_json(const std::filesystem::path& path);

/// Empty if there is no such entry.
[[nodiscard]] std::string value_of(const Entries& entries, std::string_view key);

} // namespace dt::launcher
