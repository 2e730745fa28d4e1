#include "examples/data/folder.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "base/text.h"
#include "base/text_encoding.h"
#include "dt/errors.h"
#include "examples/data/listing.h"
#include "examples/data/names.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kLongestCaptionFile = 1 << 20;
constexpr const char* kOverlayFlag = "--conditioning_data_dir";

/// Leaves single spaces between words, and drops empty lines and the blanks around each line.
std::string tidied(std::string_view text) {
  constexpr std::string_view kNoBreakSpace = "\u00a0"; // Text from a web page has these.
  std::string result;
  char gap = '\0';
  while (!text.empty()) {
    const bool no_break = text.starts_with(kNoBreakSpace);
    const char letter = no_break ? ' ' : text.front();
    text.remove_prefix(no_break ? kNoBreakSpace.size() : 1);
    if (letter == ' ' || letter == '\t' || letter == '\n') {
      gap = letter == '\n' || gap == '\n' ? '\n' : ' ';
      continue;
    }
    if (gap != '\0' && !result.empty()) {
      result += gap;
    }
    gap = '\0';
    result += letter;
  }
  return result;
}

/// The endings are in the order of preference. Windows hides extensions, so a name that was typed with one may have
/// two.
std::vector<std::string> caption_endings(const std::string& extension) {
  if (extension.empty()) {
    return {".txt", ".caption", ".txt.txt", ".caption.txt"};
  }
  const std::string ending = (extension.find('.') == std::string::npos ? "." : "") + lower_case(extension);
  return {ending, ending + ".txt"};
}

/// Holds a folder that has been listed, and finds the files in it that go with an image.
struct IndexedFolder {
  FolderListing listing;
  NameIndex captions;
  /// The names of these mark them as the masks or conditions that the run takes.
  NameIndex labels;
  NameIndex overlays;
};

class FolderReader {
 public:
  FolderReader(const FolderOptions& options, Problems& problems, Notes& notes)
      : options_(options),
        problems_(problems),
        notes_(notes),
        reads_files_(std::ranges::count(options.captions, CaptionSource::Files) > 0),
        endings_(caption_endings(options.caption_extension)) {}

  std::vector<Record> read() {
    const FolderListing& top = open(options_.folder, options_.flag).listing;
    std::vector<std::pair<RepeatedFolder, std::string>> subfolders;
    for (const std::string& name : top.folders) {
      if (const auto repeated = as_repeated_folder(name); repeated && options_.with_subfolders) {
        subfolders.emplace_back(*repeated, name);
      }
    }
    // The numbers do not decide the order, so that changing one moves no image.
    std::ranges::stable_sort(subfolders, {}, [](const auto& subfolder) { return subfolder.first.caption; });
    read_images("", {});
    for (const auto& [repeated, name] : subfolders) {
      read_images(name, repeated);
    }
    if (records_.empty() && !options_.may_be_empty) {
      refuse_empty_folder(top);
    }
    for (const auto& [path, folder] : folders_) {
      note_unused_files(folder.listing);
      for (const std::string& name : options_.with_subfolders ? unread_subfolders(folder.listing) : Names()) {
        notes_.add(
            "these subfolders are passed over. Only those directly in a folder of images are read, and only if they "
            R"(are named by their repeats, as in "1_dog".)",
            name);
      }
    }
    return std::move(records_);
  }

 private:
  using Names = std::vector<std::string>;

  /// Several flags may name one folder, which is then listed once.
  IndexedFolder& open(const fs::path& path, std::string_view flag) {
    const auto [entry, is_new] = folders_.try_emplace(identity_of(path));
    IndexedFolder& folder = entry->second;
    if (!is_new) {
      return folder;
    }
    folder.listing = list_folder(path, flag);
    for (const std::string& ending : reads_files_ ? endings_ : Names()) {
      for (ListedFile& file : folder.listing.files) {
        if (lower_case(file.name).ends_with(ending)) {
          folder.captions.add(file.name.substr(0, file.name.size() - ending.size()), file);
        }
      }
    }
    for (ListedFile& file : folder.listing.files) {
      if (!options_.overlay || file.kind == FileKind::Other) {
        continue;
      }
      if (const auto stem = masked_stem(file.name); stem && options_.overlay == Content::Mask) {
        folder.labels.add(*stem, file);
      } else if (file.kind == FileKind::Condition && options_.overlay == Content::Colour) {
        folder.labels.add(conditioned_stem(file.name), file);
      }
      if (file.kind == FileKind::Image) {
        folder.overlays.add(has_image_extension(file.name) ? without_extension(file.name) : file.name, file);
      }
    }
    return folder;
  }

  static fs::path identity_of(const fs::path& folder) {
    std::error_code error;
    const fs::path real = fs::canonical(folder, error);
    return error ? folder : real;
  }

  /// The files that go with a subfolder's images lie in a subfolder of the same name, or else at the top.
  std::vector<IndexedFolder*> open_mirror(const fs::path& root, const std::string& subfolder, std::string_view flag) {
    IndexedFolder& top = open(root, flag);
    if (std::ranges::binary_search(top.listing.folders, subfolder)) {
      return {&open(root / subfolder, flag), &top};
    }
    return {&top};
  }

  void read_images(const std::string& subfolder, const RepeatedFolder& repeated) {
    IndexedFolder& own = open(subfolder.empty() ? options_.folder : options_.folder / subfolder, options_.flag);
    const std::vector<IndexedFolder*> caption_folders =
        options_.captions_folder ? open_mirror(*options_.captions_folder, subfolder, "--captions_dir")
                                 : std::vector{&own};
    const std::vector<IndexedFolder*> overlay_folders =
        options_.overlay_folder ? open_mirror(*options_.overlay_folder, subfolder, kOverlayFlag)
                                : std::vector<IndexedFolder*>();
    for (ListedFile& image : own.listing.files) {
      if (image.kind != FileKind::Image) {
        continue;
      }
      ++image.uses;
      Record& record = records_.emplace_back(
          Record{.images = {ImageRef(own.listing.folder / image.name)}, .repeats = repeated.repeats});
      for (const CaptionSource source : options_.captions) {
        std::string caption = source == CaptionSource::Files ? caption_in_file(image.name, caption_folders)
                              : source == CaptionSource::FileNames
                                  ? caption_in_name(without_extension(image.name), true, record)
                                  : caption_in_name(repeated.caption, false, record);
        if (!caption.empty()) {
          record.captions = {std::move(caption)};
          record.caption_source = source;
          break;
        }
      }
      if (options_.overlay) {
        add_overlay(image.name, overlay_folders, own, record);
      }
    }
  }

  fs::path take(const FolderListing& listing, ListedFile& file) {
    if (++file.uses == 2) {
      notes_.add("each of these files goes with several images, whose names are alike.", listing.name_of(file.name));
    }
    return listing.folder / file.name;
  }

  std::string caption_in_file(const std::string& image, const std::vector<IndexedFolder*>& folders) {
    for (const IndexedFolder* folder : folders) {
      const std::vector<ListedFile*> found = folder->captions.find_for(image);
      if (found.empty()) {
        continue;
      }
      try {
        std::string caption = tidied(read_text(take(folder->listing, *found[0]), kLongestCaptionFile));
        if (caption.empty()) {
          notes_.add("these caption files are empty, so they count as absent.",
                     folder->listing.name_of(found[0]->name));
        }
        return caption;
      } catch (const InputError& error) {
        problems_.emplace_back(error.what());
        break;
      }
    }
    return "";
  }

  /// The name of a file is `numbered`, as in "red_fox (2)", and that of a folder is the caption as it stands.
  std::string caption_in_name(const std::string& name, bool numbered, const Record& record) {
    try {
      std::string words = decode_text(name);
      if (numbered) {
        std::erase_if(words, [](char c) { return (c >= '0' && c <= '9') || c == '(' || c == ')' || c == '-'; });
        std::ranges::replace(words, '_', ' ');
      }
      return tidied(words);
    } catch (const InputError&) {
      problems_.push_back("the name of " + record.images[0].name() + " is not " + text_encoding() +
                          ", so it is no caption. Rename it, or pass its --text_encoding.");
      return "";
    }
  }

  void add_overlay(const std::string& image, const std::vector<IndexedFolder*>& folders, const IndexedFolder& own,
                   Record& record) {
    const char* noun = options_.overlay == Content::Mask ? "mask" : "conditioning image";
    const auto look_in = [&](const IndexedFolder& folder, const NameIndex& index) {
      std::vector<ListedFile*> found = index.find_for(image);
      // A photo may be its own condition, as for a tile ControlNet, but its brightness is no mask.
      if (&folder == &own && &index == &own.overlays && options_.overlay == Content::Mask) {
        found.clear();
      }
      if (found.size() > 1) {
        problems_.push_back(fmt::format(R"({} has the {}s "{}" and "{}" in {}. Keep one.)", record.images[0].name(),
                                        noun, printable(found[0]->name), printable(found[1]->name),
                                        printable(folder.listing.folder.string())));
      }
      if (!found.empty()) {
        // An image that is its own overlay has been counted already.
        const bool itself = &folder == &own && found[0]->name == image;
        record.images.emplace_back(itself ? own.listing.folder / image : take(folder.listing, *found[0]),
                                   *options_.overlay);
      }
      return !found.empty();
    };
    for (const IndexedFolder* folder : folders) {
      if (look_in(*folder, folder->labels) || look_in(*folder, folder->overlays)) {
        return;
      }
    }
    if (!look_in(own, own.labels) && !folders.empty()) {
      problems_.push_back(fmt::format(R"({} has no {}. Put an image with the stem "{}{}" in {}.)",
                                      record.images[0].name(), noun, printable(without_extension(image)),
                                      folders[0] == &own ? "-masklabel" : "",
                                      printable(folders[0]->listing.folder.string())));
    }
  }

  [[nodiscard]] bool is_caption_file(const std::string& name) const {
    return std::ranges::any_of(endings_, [&](const std::string& ending) { return lower_case(name).ends_with(ending); });
  }

  [[nodiscard]] std::string why_unused(const ListedFile& file) const {
    if (file.kind == FileKind::Mask && options_.overlay != Content::Mask) {
      return "these files are masks by their names, so they are not trained on. DreamBooth's --masked_loss applies "
             "them to its subject's images.";
    }
    if (file.kind != FileKind::Other) {
      return "these images are passed over, since none that is trained on takes them as its mask or condition.";
    }
    if (is_caption_file(file.name)) {
      return !reads_files_ ? "these caption files are not read " + options_.why_unread + "."
                           : "these caption files are not read, since no image has their name, or it has another.";
    }
    if (is_table(file.name) || extension_of(file.name) == ".json") {
      return "these lists are not read, since the folder is read as images. --dataset_name with --caption_column "
             "reads a metadata.jsonl or metadata.csv.";
    }
    return "these files are passed over. If some are captions, name their ending with --caption_extension, and if "
           "some are images, save them as PNG or JPEG.";
  }

  void note_unused_files(const FolderListing& listing) {
    for (const ListedFile& file : listing.files) {
      if (file.uses == 0) {
        notes_.add(why_unused(file), listing.name_of(file.name));
      }
    }
  }

  [[nodiscard]] Names unread_subfolders(const FolderListing& listing) const {
    Names names;
    for (const std::string& name : listing.folders) {
      if (!folders_.contains(identity_of(listing.folder / name)) &&
          holds_images(listing.folder / name, [&](const std::string& file) { return is_caption_file(file); })) {
        names.push_back(listing.name_of(name));
      }
    }
    return names;
  }

  [[noreturn]] void refuse_empty_folder(const FolderListing& top) const {
    const Names subfolders = unread_subfolders(top);
    const std::string remedy =
        subfolders.empty()
            ? "Put the images to train on in it."
            : fmt::format(R"(It has the subfolders "{}": name one, or put repeats before their names, as in "1_dog".)",
                          fmt::join(subfolders, R"(", ")"));
    throw InputError(fmt::format(R"(the folder "{}" of {} holds no images. {})", printable(options_.folder.string()),
                                 options_.flag, remedy));
  }

  const FolderOptions& options_;
  Problems& problems_;
  Notes& notes_;
  bool reads_files_;
  Names endings_;
  std::map<fs::path, IndexedFolder> folders_;
  std::vector<Record> records_;
};

} // namespace

std::vector<Record> read_image_folder(const FolderOptions& options, Problems& problems, Notes& notes) {
  if (std::error_code ignored; options.may_be_empty && !fs::exists(options.folder, ignored)) {
    return {};
  }
  return FolderReader(options, problems, notes).read();
}

} // namespace dt::examples
