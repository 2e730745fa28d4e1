#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace dt::examples {

enum class FileKind : std::uint8_t {
  Image,
  /// Its name marks it as the mask of another image, as 3-masklabel.png is that of 3.png.
  Mask,
  /// Its name marks it as the conditioning image of another, as 3-condlabel.png is that of 3.png.
  Condition,
  Other,
};

struct ListedFile {
  std::string name;
  FileKind kind = FileKind::Other;
  /// This counts the samples that have taken the file, so that those which none has taken can be named.
  std::size_t uses = 0;
};

/// Holds what lies directly in a folder, sorted by name, but for hidden files and the litter of desktops.
struct FolderListing {
  std::filesystem::path folder;
  std::vector<ListedFile> files;
  std::vector<std::string> folders;

  /// Says how a person finds one of its files or folders.
  [[nodiscard]] std::string name_of(const std::string& entry) const;
};

/// Throws InputError, which calls it the folder of `flag`.
[[nodiscard]] FolderListing list_folder(const std::filesystem::path& folder, std::string_view flag);

/// Says whether an image, or a file that is `also_wanted` by its name, lies in the folder or in any below it.
[[nodiscard]] bool holds_images(const std::filesystem::path& folder,
                                const std::function<bool(const std::string&)>& also_wanted);

[[nodiscard]] std::string without_extension(const std::string& name);

/// Gives the stem of the image that a file is named as the mask of: "3" for 3-masklabel.png, 3_mask.png or 3.mask.png.
[[nodiscard]] std::optional<std::string> masked_stem(const std::string& name);

/// Gives the stem of the image that a file of the kind Condition belongs to.
[[nodiscard]] std::string conditioned_stem(const std::string& name);

/// This is a folder that is named as kohya's trainers expect, such as "10_sks dog".
struct RepeatedFolder {
  std::size_t repeats = 1;
  std::string caption;
};

/// Gives nothing unless the name starts with a number from 1 to 999 and an underscore. A larger number is a date.
[[nodiscard]] std::optional<RepeatedFolder> as_repeated_folder(std::string_view name);

/// Finds the files of a listing that are named after an image, to the letter or else folded.
class NameIndex {
 public:
  void add(const std::string& key, ListedFile& file);

  /// Gives those whose key is the image's name or, failing that, its stem, in the order in which they were added.
  [[nodiscard]] std::vector<ListedFile*> find_for(const std::string& image) const;

 private:
  std::unordered_map<std::string, std::vector<ListedFile*>> exact_;
  std::unordered_map<std::string, std::vector<ListedFile*>> folded_;
};

} // namespace dt::examples
