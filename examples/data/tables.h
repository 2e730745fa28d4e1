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
  /// A cell holds one text, or the items of a list of texts. For an image of the `datasets` library, that is its path.
  std::vector<std::string> texts;
  bool is_list = false;
  /// This says where dt_parquet has put an embedded image.
  std::optional<Extent> embedded;
  /// This names what it holds, for messages: "null", "a number".
  std::string kind = "text";
};

struct TableRow {
  /// This counts from 1. It is the row's first line, or in a JSON array the item's place.
  std::size_t number = 0;
  /// The keys are the columns' names.
  std::map<std::string, Cell> cells;
  /// This says why the row cannot be read, if it cannot.
  std::string fault;
};

using RowVisitor = std::function<void(const TableRow&)>;

// These take what decode_text gives. Where no row can be read, they throw InputError with the cause alone.

/// Reads one object a line, or one array of objects.
void visit_json_rows(std::string_view text, const RowVisitor& visit);

/// Cells are parted by commas, semicolons, tabs or bars. The header is the first row that has one of `known_names`,
/// folded; or else the first row.
void visit_csv_rows(std::string_view text, const std::vector<std::string>& known_names, const RowVisitor& visit);

} // namespace dt::examples
