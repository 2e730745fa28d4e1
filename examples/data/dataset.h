#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "examples/data/notes.h"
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
  /// A data set with no table has caption files with this ending, or else with .txt or .caption.
  std::string caption_extension;
  /// This is --dataset_config_name, or empty for the default.
  std::string config_name;
  /// Its revision is not used, since --revision is the model's.
  HubOptions hub;
  /// Unpacked parquet files go here, and a long report if no row is sound.
  std::filesystem::path cache_dir;
};

/// Gives the train split's rows, at least one. What is wrong with a row is added to `problems`, and its record then
/// serves only to have its other images checked. What spoils all rows, such as a missing column, is thrown as an
/// InputError. Columns and files that are left unread go to `notes`. No image is opened: see check_records.
[[nodiscard]] std::vector<Record> read_dataset(const DatasetOptions& options, Problems& problems, Notes& notes);

} // namespace dt::examples
