#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

namespace dt::examples {

/// Gives what names that look alike have in common: letter case, the coding of accents and the kind of space are gone.
[[nodiscard]] std::string folded(std::string_view name);

/// Folds a name and puts underscores for spaces, so that "File Name" is "file_name".
[[nodiscard]] std::string folded_column(std::string_view name);

/// Gives the extension in lower case, with its dot.
[[nodiscard]] std::string extension_of(const std::filesystem::path& path);

/// Every image format counts, whether dt decodes it or not.
[[nodiscard]] bool has_image_extension(const std::filesystem::path& path);

/// Both go by the extension.
[[nodiscard]] bool is_parquet(const std::filesystem::path& path);
[[nodiscard]] bool is_table(const std::filesystem::path& path);

/// Says whether a file or folder is hidden, or one that a desktop or an archiver leaves behind.
[[nodiscard]] bool is_litter(std::string_view name);

/// Finds the files that a list names, though it was written on another system.
class FileFinder {
 public:
  /// Gives the file at `root / written`, to the letter.
  [[nodiscard]] static std::optional<std::filesystem::path> exact(const std::filesystem::path& root,
                                                                  const std::string& written);
  /// Takes backslashes for slashes, and a folded name where only one file has it.
  [[nodiscard]] std::optional<std::filesystem::path> loose(const std::filesystem::path& root,
                                                           const std::string& written);

 private:
  /// Maps a folded name to the real one, which is empty if several files share it.
  using Listing = std::unordered_map<std::string, std::string>;

  const Listing& listing_of(const std::filesystem::path& folder);

  std::map<std::filesystem::path, Listing> listings_;
};

} // namespace dt::examples
