#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "examples/data/problems.h"
#include "examples/data/record.h"
#include "examples/services/hub.h"

namespace dt::examples {

struct Column {
  std::string name;
  /// This is the flag that chooses it, for messages.
  std::string flag;
  /// Only a column of images has a content.
  Content content = Content::Colour;
};

struct DatasetOptions {
  /// This is a JSON Lines, CSV or parquet file; a folder of such, or of images; or the Hub id of a data set.
  std::filesystem::path source;
  std::vector<Column> image_columns;
  /// With no name, records have no captions.
  Column caption_column;
  /// This is --dataset_config_name, or empty for the default.
  std::string config_name;
  /// Its revision is not used, since --revision is the model's.
  HubOptions hub;
  /// Unpacked parquet files go here, and a long report if no row is sound.
  std::filesystem::path cache_dir;
};

/// Gives the train split's rows, at least one. What is wrong with a row is added to `problems`, and its record then
/// serves only to have its other images checked. What spoils all rows, such as a missing column, is thrown as an
/// InputError. No image is opened: see check_records.
[[nodiscard]] std::vector<Record> read_dataset(const DatasetOptions& options, Problems& problems);

enum class CaptionSource : std::uint8_t {
  None,
  /// The caption is in STEM.txt or STEM.caption. An image with neither gets no caption.
  Files,
  /// The caption is the stem without digits, round brackets and hyphens, and with spaces for underscores.
  FileNames,
};

struct FolderOptions {
  std::filesystem::path folder;
  /// This is the flag that names it, for messages.
  std::string flag;
  /// Lets the folder be empty or absent, as before class images are made.
  bool may_be_empty = false;
  CaptionSource captions = CaptionSource::None;
  /// This says where caption files are, if not beside the images.
  std::optional<std::filesystem::path> captions_folder;
  /// Gives each record a second image, the Content::Mask of the same stem in this folder.
  std::optional<std::filesystem::path> masks_folder;
};

/// Gives a record for each image directly in the folder, sorted by name. Hidden and stray files are passed over.
[[nodiscard]] std::vector<Record> read_image_folder(const FolderOptions& options, Problems& problems);

} // namespace dt::examples
