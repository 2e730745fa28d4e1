// usage: dt_parquet FILE ROWS IMAGES [COLUMN...]
//
// Unpacks those columns of a parquet file, as parquet.h describes. It is a program of its own so that Apache Arrow is
// loaded only for parquet, and never into a process with LibTorch.

#include <parquet/column_reader.h>
#include <parquet/file_reader.h>
#include <sys/prctl.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <csignal>
#include <cstdio>
#include <set>
#include <system_error>

namespace {

using nlohmann::json;

struct WriteError : std::system_error {
  using std::system_error::system_error;
};

class Output {
 public:
  explicit Output(std::string path) : path_(std::move(path)), file_(std::fopen(path_.c_str(), "wb"), std::fclose) {
    expect(file_ != nullptr);
  }

  /// Gives the offset at which the bytes lie.
  std::uint64_t append(std::string_view bytes) {
    expect(bytes.empty() || std::fwrite(bytes.data(), bytes.size(), 1, file_.get()) == 1);
    return std::exchange(size_, size_ + bytes.size());
  }

  void sync() { expect(std::fflush(file_.get()) == 0 && (fsync(fileno(file_.get())) == 0 || errno == EINVAL)); }

 private:
  void expect(bool success) const {
    if (!success) {
      throw WriteError(errno, std::generic_category(), "cannot write " + path_);
    }
  }

  std::string path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
  std::uint64_t size_ = 0;
};

std::string column_name(const parquet::SchemaDescriptor& schema, int leaf) {
  return schema.GetColumnRoot(leaf)->name();
}

/// Adds one value of a leaf: a text, an item of a list of texts, or a part of an image.
void add_value(const parquet::ColumnDescriptor& leaf, std::string_view value, json& cell, Output& images) {
  const bool nested = leaf.path()->ToDotVector().size() > 1;
  const bool is_text = leaf.logical_type()->is_string();
  if (leaf.max_repetition_level() > 0) {
    cell = cell.is_array() ? std::move(cell) : json::array();
    cell.push_back(is_text ? json(value) : json());
  } else if (!nested && is_text) {
    cell = value;
  } else {
    cell = cell.is_object() ? std::move(cell) : json::object();
    if (is_text && leaf.name() == "path") {
      cell["path"] = value;
    } else if (!is_text && (!nested || leaf.name() == "bytes")) {
      cell["offset"] = images.append(value);
      cell["size"] = value.size();
    }
  }
}

void read_leaf(parquet::ColumnReader& any_reader, const std::string& column, std::vector<json>& rows, Output& images) {
  auto& reader = static_cast<parquet::ByteArrayReader&>(any_reader);
  std::size_t begun = 0;
  while (reader.HasNext()) {
    std::int16_t definition = 0;
    std::int16_t repetition = 0;
    parquet::ByteArray value;
    std::int64_t values = 0;
    if (reader.ReadBatch(1, &definition, &repetition, &value, &values) == 0) {
      break;
    }
    begun += repetition == 0 ? 1 : 0;
    if (values > 0) {
      add_value(*reader.descr(), {reinterpret_cast<const char*>(value.ptr), value.len}, rows.at(begun - 1)[column],
                images);
    }
  }
  if (begun != rows.size()) {
    throw std::runtime_error("the column \"" + column + "\" has the wrong number of rows");
  }
}

void unpack(const std::string& path, const std::set<std::string>& wanted, Output& lines, Output& images) {
  parquet::ReaderProperties properties;
  properties.enable_buffered_stream(); // One page is in memory, not a whole row group.
  properties.set_page_checksum_verification(true);
  const auto file = parquet::ParquetFileReader::OpenFile(path, /*memory_map=*/false, properties);
  const parquet::SchemaDescriptor& schema = *file->metadata()->schema();
  json blank = json::object();
  for (int leaf = 0; leaf < schema.num_columns(); ++leaf) {
    const bool is_number = schema.Column(leaf)->physical_type() != parquet::Type::BYTE_ARRAY &&
                           schema.GetColumnRoot(leaf)->is_primitive() &&
                           !schema.Column(leaf)->logical_type()->is_null();
    blank[column_name(schema, leaf)] = is_number ? json(0) : json();
  }
  for (int index = 0; index < file->metadata()->num_row_groups(); ++index) {
    const auto group = file->RowGroup(index);
    std::vector<json> rows(static_cast<std::size_t>(group->metadata()->num_rows()), blank);
    for (int leaf = 0; leaf < schema.num_columns(); ++leaf) {
      const std::string column = column_name(schema, leaf);
      if (wanted.contains(column) && schema.Column(leaf)->physical_type() == parquet::Type::BYTE_ARRAY) {
        read_leaf(*group->Column(leaf), column, rows, images);
      }
    }
    for (const json& row : rows) {
      lines.append(row.dump(-1, ' ', false, json::error_handler_t::replace) + '\n');
    }
  }
  images.sync();
  lines.sync();
}

} // namespace

int main(int argc, char** argv) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    if (argc < 4) {
      throw std::runtime_error("usage: dt_parquet FILE ROWS IMAGES [COLUMN...]");
    }
    Output lines(argv[2]);
    Output images(argv[3]);
    unpack(argv[1], {argv + 4, argv + argc}, lines, images);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return dynamic_cast<const WriteError*>(&error) != nullptr ? 3 : 2;
  }
}
