#include "examples/data/unread.h"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "base/text.h"
#include "examples/data/listing.h"
#include "examples/data/names.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;

constexpr const char* kUnreadFolders = "the images in these folders are passed over, since the train split lacks them.";

std::string parent_of(const std::string& path) {
  return path.substr(0, path.rfind('/') + 1);
}

bool is_hidden(const std::string& path) {
  return std::ranges::any_of(fs::path(path), [](const fs::path& part) { return is_litter(part.native()); });
}

/// Gives the paths of the records' images from the root, however their table spells them.
std::unordered_set<std::string> paths_from(const fs::path& root, std::span<const Record> records) {
  const std::string prefix = printable((root / "").string());
  const fs::path here = fs::current_path();
  const fs::path whole_root = (here / prefix).lexically_normal();
  std::unordered_set<std::string> paths;
  for (const Record& record : records) {
    for (const ImageRef& image : record.images) {
      const std::string name = image.name();
      const bool plain = name.starts_with(prefix) && name.find("./", prefix.size()) == std::string::npos &&
                         name.find("//", prefix.size()) == std::string::npos;
      paths.insert(plain ? name.substr(prefix.size())
                         : (here / name).lexically_normal().lexically_relative(whole_root).string());
    }
  }
  return paths;
}

} // namespace

void note_unread_files(const fs::path& root, const std::vector<std::string>& files, const Split& split,
                       std::span<const Record> records, Notes& notes) {
  const std::unordered_set<std::string> used = paths_from(root, records);
  std::set<std::string> read_folders;
  for (const std::string& path : used) {
    read_folders.insert(parent_of(path));
  }
  const auto name_of = [&](const std::string& path) { return printable((root / path).string()); };
  std::set<std::string> unread_folders;
  for (const std::string& file : files) {
    const std::string shown = printable(file);
    const bool in_read_folder = read_folders.contains(parent_of(shown));
    // Without a table the folders were read as images, and their reader has named what it left in them.
    if (used.contains(shown) || (in_read_folder && split.tables.empty()) || is_hidden(file)) {
      continue;
    }
    if (has_image_extension(file) && !in_read_folder) {
      unread_folders.insert(parent_of(file));
    } else if (has_image_extension(file)) {
      notes.add("these images are passed over, since no row names them.", name_of(file));
    } else if (is_table(file) && std::ranges::count(split.tables, file) == 0) {
      notes.add("these tables are not read, since others make up the train split.", name_of(file));
    } else if (in_read_folder && (extension_of(file) == ".txt" || extension_of(file) == ".caption")) {
      notes.add("these caption files are not read, since the data set has a table.", name_of(file));
    }
  }
  // A folder that is a link is not among the files.
  for (const std::string& folder : list_folder(root, "the data set").folders) {
    const auto within = read_folders.lower_bound(printable(folder) + '/');
    const bool read = within != read_folders.end() && within->starts_with(printable(folder) + '/');
    if (!read && fs::is_symlink(root / folder) && holds_images(root / folder, [](const auto&) { return false; })) {
      unread_folders.insert(folder + '/');
    }
  }
  for (const std::string& folder : unread_folders) {
    notes.add(kUnreadFolders, name_of(folder));
  }
}

} // namespace dt::examples
