#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "examples/data/record.h"

namespace dt::examples {

struct Cell {
  /// One text, or the items of a list of texts. For an image of the `datasets` library, its path.
  std::vector<std::string> texts;
  bool is_list = false;
  /// Where dt_parquet has put an embedded image.
  std::optional<Extent> embedded;
  /// What it holds, for messages: "null", "a number".
  std::string kind = "text";
};

struct TableRow {
  /// Of its first line, from 1; or in a JSON array, of the item.
  std::size_t number = 0;
  /// By the columns' names.
  std::map<std::string, Cell> cells;
  /// Why the row cannot be read, if it cannot.
  std::string fault;
};

using RowVisitor = std::function<void(const TableRow&)>;

// These take what decode_text gives. Where no row can be read, they throw InputError with the cause alone.

/// One object a line, or one array of objects.
void visit_json_rows(std::string_view text, const RowVisitor& visit);

/// Cells are parted by commas, semicolons, tabs or bars. The header is the first row that has one of `known_names`,
/// folded; or else the first row.
void visit_csv_rows(std::string_view text, const std::vector<std::string>& known_names, const RowVisitor& visit);

} // namespace dt::examples
