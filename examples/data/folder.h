#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "examples/data/notes.h"
#include "examples/data/problems.h"
#include "examples/data/record.h"

namespace dt::examples {

struct FolderOptions {
  std::filesystem::path folder;
  /// This is the flag that names it, for messages.
  std::string flag;
  /// Lets the folder be empty or absent, as before class images are made.
  bool may_be_empty = false;
  /// Without it the caller answers for the subfolders.
  bool with_subfolders = true;

  /// An image takes the first caption that it has from these sources, and has none if they give none.
  std::vector<CaptionSource> captions;
  /// If the sources leave caption files out, this ends the sentence "these caption files are not read ...".
  std::string why_unread = "without --external_captions";
  /// Without it, the names of caption files end in .txt or .caption.
  std::string caption_extension;
  /// This says where caption files are, if not beside the images.
  std::optional<std::filesystem::path> captions_folder;

  /// Gives each record a second image with this content: the one of the same stem in `overlay_folder`. A mask may also
  /// lie beside its image, and without that folder an image may have none.
  std::optional<Content> overlay;
  std::optional<std::filesystem::path> overlay_folder;
};

/// Gives a record for each image directly in the folder, and then for those in subfolders that are named as kohya's
/// trainers expect. Every other file, and every other subfolder with images, is named in `notes`.
[[nodiscard]] std::vector<Record> read_image_folder(const FolderOptions& options, Problems& problems, Notes& notes);

} // namespace dt::examples
