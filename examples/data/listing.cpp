#include "examples/data/listing.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <set>
#include <unordered_set>

#include "base/files.h"
#include "base/text.h"
#include "dt/errors.h"
#include "examples/data/names.h"
#include "examples/images/image.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;

// OneTrainer ends the stems of its masks and of its conditioning images so.
constexpr std::string_view kMaskLabel = "-masklabel";
constexpr std::string_view kConditionLabel = "-condlabel";

bool is_image(const fs::path& file) {
  // A folder may hold one of these for each image, and opening them all would slow the start down.
  constexpr auto kNeverImages = std::to_array<std::string_view>({".txt", ".caption", ".json", ".npz", ".safetensors"});
  if (has_image_extension(file)) {
    return true;
  }
  if (std::ranges::count(kNeverImages, extension_of(file)) > 0 || !is_file(file)) {
    return false;
  }
  try {
    return starts_like_an_image(InputFile(file).head(kSignatureBytes));
  } catch (const InputError&) {
    return false;
  }
}

/// A name such as gas_mask.png may be a photo's, so it marks a mask only beside the image that it would belong to.
void mark_masks(std::vector<ListedFile>& files) {
  std::unordered_set<std::string> images;
  std::vector<ListedFile*> doubtful;
  for (ListedFile& file : files) {
    const std::string stem = file.kind == FileKind::Image ? lower_case(without_extension(file.name)) : "";
    if (stem.ends_with(kMaskLabel)) {
      file.kind = FileKind::Mask;
    } else if (stem.ends_with(kConditionLabel)) {
      file.kind = FileKind::Condition;
    } else if (stem.ends_with("mask") && masked_stem(file.name)) {
      doubtful.push_back(&file);
    }
  }
  for (std::size_t i = 0; i < files.size() && !doubtful.empty(); ++i) {
    if (files[i].kind == FileKind::Image) {
      images.insert({folded(files[i].name), folded(without_extension(files[i].name))});
    }
  }
  for (ListedFile* file : doubtful) {
    file->kind = images.contains(folded(*masked_stem(file->name))) ? FileKind::Mask : FileKind::Image;
  }
}

} // namespace

std::string FolderListing::name_of(const std::string& entry) const {
  return printable((folder / entry).string());
}

FolderListing list_folder(const fs::path& folder, std::string_view flag) {
  FolderListing listing{folder};
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); entry != fs::directory_iterator(); entry.increment(error)) {
    std::error_code ignored; // A link that leads nowhere counts as a file, and is reported as one.
    std::string name = entry->path().filename().string();
    if (is_litter(name)) {
      continue;
    }
    if (entry->is_directory(ignored)) {
      listing.folders.push_back(std::move(name));
    } else {
      listing.files.push_back({std::move(name), is_image(entry->path()) ? FileKind::Image : FileKind::Other});
    }
  }
  if (error) {
    throw InputError(fmt::format(R"(cannot read the folder "{}" of {}: {}. Check the path.)",
                                 printable(folder.string()), flag, error.message()));
  }
  std::ranges::sort(listing.files, {}, &ListedFile::name);
  std::ranges::sort(listing.folders);
  mark_masks(listing.files);
  return listing;
}

bool holds_images(const fs::path& folder, const std::function<bool(const std::string&)>& also_wanted) {
  std::set<fs::path> seen; // Links may lead in a circle.
  for (std::vector waiting{folder}; !waiting.empty();) {
    std::error_code error;
    const fs::path next = fs::canonical(waiting.back(), error);
    waiting.pop_back();
    if (!seen.insert(next).second) {
      continue;
    }
    for (fs::directory_iterator entry(next, error); entry != fs::directory_iterator(); entry.increment(error)) {
      const std::string name = entry->path().filename().string();
      if (is_litter(name)) {
        continue;
      }
      if (std::error_code ignored; entry->is_directory(ignored)) {
        waiting.push_back(entry->path());
      } else if (also_wanted(name) || is_image(entry->path())) {
        return true;
      }
    }
    if (error) { // A folder that cannot be read may hold some.
      return true;
    }
  }
  return false;
}

std::string without_extension(const std::string& name) {
  return name.substr(0, name.rfind('.'));
}

std::optional<std::string> masked_stem(const std::string& name) {
  constexpr auto kEndings = std::to_array<std::string_view>({kMaskLabel, "_mask", "-mask", ".mask"});
  const std::string stem = lower_case(without_extension(name));
  for (const std::string_view ending : kEndings) {
    if (stem.ends_with(ending)) {
      return name.substr(0, stem.size() - ending.size());
    }
  }
  return std::nullopt;
}

std::string conditioned_stem(const std::string& name) {
  return name.substr(0, without_extension(name).size() - kConditionLabel.size());
}

std::optional<RepeatedFolder> as_repeated_folder(std::string_view name) {
  constexpr std::size_t kMostRepeats = 999;
  std::size_t repeats = 0;
  const std::string_view rest(std::from_chars(name.begin(), name.end(), repeats).ptr, name.end());
  if (repeats == 0 || repeats > kMostRepeats || !rest.starts_with('_')) {
    return std::nullopt;
  }
  return RepeatedFolder{repeats, std::string(rest.substr(1))};
}

void NameIndex::add(const std::string& key, ListedFile& file) {
  exact_[key].push_back(&file);
  folded_[folded(key)].push_back(&file);
}

std::vector<ListedFile*> NameIndex::find_for(const std::string& image) const {
  for (const std::string& key : {image, without_extension(image)}) {
    if (const auto found = exact_.find(key); found != exact_.end()) {
      return found->second;
    }
    if (const auto found = folded_.find(folded(key)); found != folded_.end()) {
      return found->second;
    }
  }
  return {};
}

} // namespace dt::examples
