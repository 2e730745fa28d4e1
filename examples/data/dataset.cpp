#include "examples/data/dataset.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/text.h"
#include "base/text_encoding.h"
#include "dt/errors.h"
#include "dt/rehearsal.h"
#include "examples/data/folder.h"
#include "examples/data/listing.h"
#include "examples/data/names.h"
#include "examples/data/parquet.h"
#include "examples/data/split.h"
#include "examples/data/tables.h"
#include "examples/data/unread.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kLargestList = std::size_t{2} << 30;
constexpr std::size_t kLargestCard = 1 << 20;
constexpr const char* kCard = "README.md";

/// The image folders of the `datasets` library call the column "image" "file_name", and "x" "x_file_name".
std::vector<std::string> spellings_of(const Column& column) {
  std::vector<std::string> names = {column.name, column.name + "_file_name"};
  if (column.name == "image") {
    names.emplace_back("file_name");
  }
  return names;
}

const Cell* find_cell(const TableRow& row, const Column& column) {
  const std::vector<std::string> names = spellings_of(column);
  for (const std::string& name : names) {
    if (const auto found = row.cells.find(name); found != row.cells.end()) {
      return &found->second;
    }
  }
  for (const std::string& name : names) {
    for (const auto& [key, cell] : row.cells) {
      if (folded_column(key) == folded_column(name)) {
        return &cell;
      }
    }
  }
  return nullptr;
}

std::string no_column(const Column& column, const std::vector<std::string>& present) {
  std::string names;
  for (std::size_t i = 0; i < std::min<std::size_t>(present.size(), 50); ++i) {
    names += fmt::format(R"({}"{}")", i == 0 ? "" : ", ", printable(present[i].substr(0, 80)));
  }
  return fmt::format(R"(there is no column "{}". Its columns are {}: choose one with {}.)", printable(column.name),
                     names.empty() ? "none" : names, column.flag);
}

/// Turns the rows of tables into records.
class TableReader {
 public:
  TableReader(const DatasetOptions& options, Problems& problems, Notes& notes)
      : options_(options), problems_(problems), notes_(notes), columns_(options.image_columns) {
    if (!options.caption_column.name.empty()) {
      columns_.push_back(options.caption_column);
    }
    for (const Column& column : columns_) {
      std::ranges::copy(spellings_of(column), std::back_inserter(names_));
    }
  }

  /// A relative path starts from the table's own folder, or from the roots that are tried before and after it.
  std::vector<Record> read(const std::vector<fs::path>& tables, const std::vector<fs::path>& roots_before,
                           const std::vector<fs::path>& roots_after) {
    std::vector<fs::path> parquet_files;
    std::ranges::copy_if(tables, std::back_inserter(parquet_files), is_parquet);
    const std::vector<Unpacked> unpacked = unpack_parquet(parquet_files, names_, options_.cache_dir);
    auto next_unpacked = unpacked.begin();
    for (const fs::path& table : tables) {
      name_ = printable(table.string());
      roots_ = roots_before;
      roots_.push_back(table.parent_path());
      roots_.insert(roots_.end(), roots_after.begin(), roots_after.end());
      try {
        is_parquet(table) ? read_unpacked(*next_unpacked++) : read_list(table);
      } catch (const InputError& error) {
        problems_.emplace_back(error.what());
      }
      if (lacks_column_) { // The other tables will lack it too.
        return {};
      }
    }
    return std::move(records_);
  }

 private:
  void read_unpacked(const Unpacked& unpacked) {
    if (!unpacked.fault.empty()) {
      throw InputError(name_ + ": " + unpacked.fault);
    }
    images_file_ = unpacked.images;
    unit_ = "row";
    read_rows([&](const RowVisitor& visit) { visit_json_rows(read_file(unpacked.rows), visit); });
  }

  void read_list(const fs::path& table) {
    if (InputFile(table).head(4) == "PK\x03\x04") {
      throw InputError(name_ + " is a workbook or an archive. Save it as CSV or JSON Lines.");
    }
    const std::string text = read_text(table, kLargestList);
    const bool array = trimmed(text).starts_with('[');
    const bool json = array || trimmed(text).starts_with('{') || extension_of(table).starts_with(".json");
    images_file_.clear();
    unit_ = array ? "item" : "line";
    read_rows(
        [&](const RowVisitor& visit) { json ? visit_json_rows(text, visit) : visit_csv_rows(text, names_, visit); });
  }

  void read_rows(const std::function<void(const RowVisitor&)>& source) {
    const std::size_t problems_before = problems_.size();
    std::vector<bool> seen(columns_.size());
    std::optional<std::vector<std::string>> first_keys;
    try {
      source([&](const TableRow& row) {
        if (!row.fault.empty()) {
          complain(row, row.fault);
          return;
        }
        for (std::size_t i = 0; i < seen.size(); ++i) {
          seen[i] = seen[i] || find_cell(row, columns_[i]) != nullptr;
        }
        first_keys = first_keys ? std::move(first_keys) : keys_of(row);
        note_unread_columns(row);
        add_record(row);
      });
    } catch (const InputError& error) {
      throw InputError(name_ + ": " + error.what());
    }
    // A column that no row has is one fault, not one for each row.
    if (first_keys && std::ranges::count(seen, false) > 0) {
      problems_.resize(problems_before);
      for (std::size_t i = 0; i < seen.size(); ++i) {
        if (!seen[i]) {
          problems_.push_back(name_ + ": " + no_column(columns_[i], *first_keys));
        }
      }
      lacks_column_ = true;
    }
  }

  static std::vector<std::string> keys_of(const TableRow& row) {
    std::vector<std::string> keys;
    for (const auto& [key, cell] : row.cells) {
      keys.push_back(key);
    }
    return keys;
  }

  void note_unread_columns(const TableRow& row) {
    for (const auto& entry : row.cells) {
      const auto takes_it = [&](const Column& column) { return find_cell(row, column) == &entry.second; };
      if (known_keys_.insert(entry.first).second && std::ranges::none_of(columns_, takes_it)) {
        notes_.add("these columns are not read. --caption_column chooses the one with the captions.",
                   '"' + printable(entry.first.substr(0, 80)) + '"');
      }
    }
  }

  void add_record(const TableRow& row) {
    Record record;
    for (const Column& column : options_.image_columns) {
      if (std::optional<ImageRef> image = image_in(row, column)) {
        record.images.push_back(std::move(*image));
      }
    }
    if (!options_.caption_column.name.empty()) {
      record.captions = captions_in(row, options_.caption_column);
    }
    if (!record.images.empty()) {
      record.images.resize(options_.image_columns.size(), ImageRef(record.images[0]));
      records_.push_back(std::move(record));
    }
  }

  const Cell* cell_in(const TableRow& row, const Column& column) {
    const Cell* cell = find_cell(row, column);
    if (cell == nullptr) {
      complain(row, fmt::format(R"(it lacks the column "{}". Add it, or remove the row.)", printable(column.name)));
    }
    return cell;
  }

  std::optional<ImageRef> image_in(const TableRow& row, const Column& column) {
    const Cell* cell = cell_in(row, column);
    if (cell == nullptr) {
      return std::nullopt;
    }
    if (cell->embedded && !images_file_.empty()) {
      return ImageRef(images_file_, *cell->embedded,
                      fmt::format(R"({}, row {}, column "{}")", name_, row.number, printable(column.name)),
                      column.content);
    }
    if (cell->texts.empty() || cell->is_list) {
      complain(row, fmt::format(R"(the column "{}" must hold a file's path, not {}. Check {}.)", printable(column.name),
                                cell->kind, column.flag));
      return std::nullopt;
    }
    const std::string& written = cell->texts[0];
    for (const bool exact : {true, false}) {
      for (const fs::path& root : roots_) {
        if (const auto file = exact ? FileFinder::exact(root, written) : finder_.loose(root, written)) {
          return ImageRef(*file, column.content);
        }
      }
    }
    const bool remote = written.starts_with("http://") || written.starts_with("https://");
    complain(row, fmt::format(R"(the image "{}" in the column "{}" is {})", printable(written.substr(0, 300)),
                              printable(column.name),
                              remote ? "a URL. Download it, and give its path."
                                     : "missing. Give its path from the list's folder, or remove the row."));
    return std::nullopt;
  }

  std::vector<std::string> captions_in(const TableRow& row, const Column& column) {
    const Cell* cell = cell_in(row, column);
    if (cell != nullptr && (cell->is_list || cell->kind == "text")) {
      return cell->texts;
    }
    if (cell != nullptr) {
      complain(row, fmt::format(R"(the column "{}" holds {}, but a caption is text in quotes ("" for none), or a list )"
                                "of such. Mend it, or check {}.",
                                printable(column.name), cell->kind, column.flag));
    }
    return {""};
  }

  void complain(const TableRow& row, const std::string& fault) {
    problems_.push_back(fmt::format("{}, {} {}: {}", name_, unit_, row.number, fault));
  }

  const DatasetOptions& options_;
  Problems& problems_;
  Notes& notes_;
  std::vector<Column> columns_;
  std::vector<std::string> names_; // These are all spellings of columns_.
  std::set<std::string> known_keys_;
  FileFinder finder_;
  std::vector<Record> records_;
  bool lacks_column_ = false;

  // The rest describe the table that is being read.
  std::string name_;
  std::string_view unit_;
  std::vector<fs::path> roots_;
  fs::path images_file_;
};

/// With no table, an image is a row: "image" is itself, "label" its folder's name, and "text" its caption file.
std::vector<Record> read_bare_images(const fs::path& root, const Split& split, const DatasetOptions& options,
                                     Problems& problems, Notes& notes) {
  const Column& caption = options.caption_column;
  std::vector<Column> absent;
  std::ranges::copy_if(options.image_columns, std::back_inserter(absent),
                       [](const Column& column) { return column.name != "image"; });
  if (!caption.name.empty() && caption.name != "label" && caption.name != "text") {
    absent.push_back(caption);
  }
  if (!absent.empty()) {
    throw InputError(fmt::format("{} has no metadata.jsonl, metadata.csv or parquet file, so {}",
                                 printable(root.string()), no_column(absent[0], {"image", "label", "text"})));
  }
  std::set<fs::path> folders;
  for (const std::string& file : split.loose_files) {
    folders.insert((root / file).parent_path());
  }
  std::vector<Record> records;
  for (const fs::path& folder : folders) {
    FolderOptions images{.folder = folder,
                         .flag = "the data set",
                         .may_be_empty = true,
                         .with_subfolders = false,
                         .why_unread = "without --caption_column text",
                         .caption_extension = options.caption_extension};
    if (caption.name == "text") {
      images.captions = {CaptionSource::Files};
    }
    if (folder != root && as_repeated_folder(folder.filename().string())) {
      notes.add("the numbers of these folders are not taken as repeats. Name the folder with --instance_data_dir.",
                printable(folder.string()));
    }
    for (Record& record : read_image_folder(images, problems, notes)) {
      if (caption.name == "label") {
        record.captions = {printable(folder.filename().string())};
      }
      const ImageRef image = record.images[0];
      record.images.clear();
      for (const Column& column : options.image_columns) {
        record.images.push_back(image.as(column.content));
      }
      records.push_back(std::move(record));
    }
  }
  return records;
}

std::string card_in(const fs::path& folder) {
  std::string bytes = is_file(folder / kCard) ? InputFile(folder / kCard).head(kLargestCard) : "";
  try {
    return decode_text(bytes, kUtf8);
  } catch (const InputError&) {
    return bytes; // Only the YAML at its top matters.
  }
}

Split chosen_split(const HubFiles& files, const std::string& card, const DatasetOptions& options) {
  try {
    return find_train_split(files, card, options.config_name);
  } catch (const InputError& error) {
    throw InputError("the data set " + printable(options.source.string()) + ": " + error.what());
  }
}

/// The card comes first, since it says which files the split has.
fs::path fetch(const DatasetOptions& options) {
  HubOptions hub = options.hub;
  hub.revision.clear();
  HubRequest request{.kind = HubKind::Dataset, .id = options.source.string(), .flag = "--dataset_name"};
  request.choose = [](const HubFiles& listed) {
    return std::ranges::count(listed, kCard) > 0 ? HubFiles{kCard}
                                                 : HubFiles(listed.begin(), listed.begin() + (listed.empty() ? 0 : 1));
  };
  const std::string card = card_in(hub_snapshot(request, hub));

  request.choose = [&](const HubFiles& listed) {
    Split split = chosen_split(listed, card, options);
    split.tables.insert(split.tables.end(), split.loose_files.begin(), split.loose_files.end());
    return split.tables;
  };
  request.suffices = [&](const fs::path& snapshot) {
    try {
      return !request.choose(files_under(snapshot)).empty();
    } catch (const InputError&) {
      return false;
    }
  };
  return hub_snapshot(request, hub);
}

/// Gives the files under `root`, but for the output and the cache of runs that were started inside it.
HubFiles without_runs(const fs::path& root, const fs::path& cache_dir) {
  HubFiles files = files_under(root);
  std::error_code ignored;
  std::vector<std::string> left_out{fs::relative(cache_dir, root, ignored).string() + "/"};
  for (const std::string& file : files) {
    if (file.ends_with("/plan.json")) {
      left_out.push_back(fs::path(file).parent_path().string() + "/");
    }
  }
  std::erase_if(files, [&](const std::string& file) {
    return std::ranges::any_of(left_out, [&](const std::string& folder) { return file.starts_with(folder); });
  });
  return files;
}

std::vector<Record> read_source(const DatasetOptions& options, Problems& problems, Notes& notes) {
  TableReader reader(options, problems, notes);
  if (is_file(options.source)) {
    if (!options.config_name.empty()) {
      throw InputError("--dataset_config_name chooses among a folder's files, and " +
                       printable(options.source.string()) + " is one file. Leave it out.");
    }
    // A list by itself starts from the current folder, as in diffusers' script.
    return reader.read({options.source}, {""}, {});
  }
  const bool local = is_folder(options.source);
  if (!local && (!is_hub_id(options.source.string()) || is_table(options.source))) {
    throw InputError(fmt::format(R"(the data set "{}" is no file or folder, nor a Hub id. Check the path.)",
                                 printable(options.source.string())));
  }
  const fs::path root = local ? options.source : fetch(options);
  const HubFiles files = without_runs(root, options.cache_dir);
  const Split split = chosen_split(files, card_in(root), options);
  std::vector<fs::path> tables;
  for (const std::string& table : split.tables) {
    tables.push_back(root / table);
  }
  std::vector<Record> records =
      tables.empty() ? read_bare_images(root, split, options, problems, notes) : reader.read(tables, {}, {root, ""});
  if (!tables.empty() && !options.caption_extension.empty()) {
    notes.add("--caption_extension has no effect: the captions are in a table.", printable(tables[0].string()));
  }
  if (!rehearsing()) {
    note_unread_files(root, files, split, records, notes);
  }
  return records;
}

} // namespace

std::vector<Record> read_dataset(const DatasetOptions& options, Problems& problems, Notes& notes) {
  std::vector<Record> records = read_source(options, problems, notes);
  if (records.empty()) {
    throw InputError(problems.empty()
                         ? printable(options.source.string()) + " lists no samples. Give it a row for each."
                         : report_of(problems, options.cache_dir, /*writes=*/true));
  }
  return records;
}

} // namespace dt::examples
