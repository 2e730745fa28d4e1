#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "base/text_encoding.h"
#include "dt/errors.h"
#include "examples/data/dataset.h"
#include "examples/data/names.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kLongestCaptionFile = 1 << 20;

/// The names directly in a folder, sorted.
struct Listing {
  fs::path folder;
  std::vector<std::string> files;
  std::vector<std::string> folders;
};

Listing list_folder(const fs::path& folder, std::string_view role) {
  Listing listing{folder};
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); entry != fs::directory_iterator(); entry.increment(error)) {
    std::error_code ignored; // A link that leads nowhere counts as a file, and is reported as one.
    if (std::string name = entry->path().filename().string(); !is_litter(name)) {
      (entry->is_directory(ignored) ? listing.folders : listing.files).push_back(std::move(name));
    }
  }
  if (error) {
    throw InputError(fmt::format(R"(cannot read the folder "{}" of {}: {}. Check the path.)",
                                 printable(folder.string()), role, error.message()));
  }
  std::ranges::sort(listing.files);
  std::ranges::sort(listing.folders);
  return listing;
}

bool is_image(const fs::path& file) {
  if (has_image_extension(file)) {
    return true;
  }
  const std::string extension = extension_of(file);
  if (extension == ".txt" || extension == ".caption" || !is_file(file)) {
    return false;
  }
  try {
    return starts_like_an_image(InputFile(file).head(kSignatureBytes));
  } catch (const InputError&) {
    return false;
  }
}

std::string stem_of(const std::string& name) {
  return fs::path(name).stem().string();
}

/// Finds files by a key, to the letter or else folded.
class Index {
 public:
  void add(const std::string& key, const std::string& name) {
    exact_[key].push_back(name);
    folded_[folded(key)].push_back(name);
  }

  [[nodiscard]] std::vector<std::string> find(const std::string& key) const {
    if (const auto found = exact_.find(key); found != exact_.end()) {
      return found->second;
    }
    const auto found = folded_.find(folded(key));
    return found == folded_.end() ? std::vector<std::string>() : found->second;
  }

 private:
  std::unordered_map<std::string, std::vector<std::string>> exact_;
  std::unordered_map<std::string, std::vector<std::string>> folded_;
};

/// Puts the text on one line, with single spaces.
std::string joined_words(std::string_view text) {
  std::string words;
  for (const char c : text) {
    if (c == '\xa0' && words.ends_with('\xc2')) { // Text from a web page has no-break spaces.
      words.pop_back();
      words += words.ends_with(' ') ? "" : " ";
    } else if (c != ' ' && c != '\t' && c != '\n') {
      words += c;
    } else if (!words.ends_with(' ')) {
      words += ' ';
    }
  }
  return std::string(trimmed(words));
}

void caption_from_names(const std::vector<std::string>& names, std::vector<Record>& records, Problems& problems) {
  for (std::size_t i = 0; i < names.size(); ++i) {
    try {
      std::string stem = decode_text(stem_of(names[i]));
      std::erase_if(stem, [](char c) { return (c >= '0' && c <= '9') || c == '(' || c == ')' || c == '-'; });
      std::ranges::replace(stem, '_', ' ');
      records[i].captions = {joined_words(stem)};
    } catch (const InputError&) {
      problems.push_back("the name of " + records[i].images[0].name() + " is not " + text_encoding() +
                         ", so it is no caption. Rename it, or pass its --text_encoding.");
    }
  }
}

void caption_from_files(const Listing& listing, const std::vector<std::string>& names, std::vector<Record>& records,
                        Problems& problems) {
  Index index;
  // The endings are in the order of preference. Windows hides extensions, so a name that was typed with one may have
  // two.
  for (const std::string_view ending : {".txt", ".caption", ".txt.txt", ".caption.txt"}) {
    for (const std::string& name : listing.files) {
      if (lower_case(name).ends_with(ending)) {
        index.add(name.substr(0, name.size() - ending.size()), name);
      }
    }
  }
  for (std::size_t i = 0; i < names.size(); ++i) {
    std::vector<std::string> found = index.find(names[i]);
    found = found.empty() ? index.find(stem_of(names[i])) : found;
    try {
      std::string caption =
          found.empty() ? "" : joined_words(read_text(listing.folder / found[0], kLongestCaptionFile));
      if (!caption.empty()) {
        records[i].captions = {std::move(caption)};
      }
    } catch (const InputError& error) {
      problems.emplace_back(error.what());
    }
  }
}

void add_masks(const Listing& listing, const std::vector<std::string>& names, std::vector<Record>& records,
               Problems& problems) {
  Index index;
  for (const std::string& name : listing.files) {
    if (is_image(listing.folder / name)) {
      index.add(has_image_extension(name) ? stem_of(name) : name, name);
    }
  }
  for (std::size_t i = 0; i < names.size(); ++i) {
    std::vector<std::string> found = index.find(names[i]);
    found = found.empty() ? index.find(stem_of(names[i])) : found;
    std::vector<ImageRef>& images = records[i].images;
    if (found.empty()) {
      problems.push_back(fmt::format(R"({} has no mask. Put an image with the stem "{}" in {}.)", images[0].name(),
                                     printable(stem_of(names[i])), printable(listing.folder.string())));
    } else if (found.size() > 1) {
      problems.push_back(fmt::format(R"({} has the masks "{}" and "{}" in {}. Keep one.)", images[0].name(),
                                     printable(found[0]), printable(found[1]), printable(listing.folder.string())));
    }
    images.push_back(found.empty() ? images[0] : ImageRef(listing.folder / found[0], Content::Mask));
  }
}

} // namespace

std::vector<Record> read_image_folder(const FolderOptions& options, Problems& problems) {
  if (std::error_code ignored; options.may_be_empty && !fs::exists(options.folder, ignored)) {
    return {};
  }
  const Listing listing = list_folder(options.folder, options.flag);
  std::vector<std::string> names;
  std::vector<Record> records;
  for (const std::string& name : listing.files) {
    if (is_image(options.folder / name)) {
      names.push_back(name);
      records.push_back({.images = {ImageRef(options.folder / name)}});
    }
  }
  if (records.empty() && !options.may_be_empty) {
    const std::string remedy = listing.folders.empty()
                                   ? "Put PNG, JPEG, WebP or BMP files in it."
                                   : fmt::format(R"(Folders within it are not searched: name one, such as "{}".)",
                                                 printable((options.folder / listing.folders[0]).string()));
    throw InputError(fmt::format(R"(the folder "{}" of {} holds no images. {})", printable(options.folder.string()),
                                 options.flag, remedy));
  }

  if (options.captions == CaptionSource::FileNames) {
    caption_from_names(names, records, problems);
  } else if (options.captions == CaptionSource::Files) {
    caption_from_files(options.captions_folder ? list_folder(*options.captions_folder, "captions") : listing, names,
                       records, problems);
  }
  if (options.masks_folder) {
    add_masks(list_folder(*options.masks_folder, "masks"), names, records, problems);
  }
  return records;
}

} // namespace dt::examples
