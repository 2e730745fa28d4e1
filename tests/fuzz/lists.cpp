// An input is a text file. It reaches the decoding of text, CSV, JSON Lines, and the choice of a data set's files.

#include "base/text.h"
#include "base/text_encoding.h"
#include "examples/data/names.h"
#include "examples/data/split.h"
#include "examples/data/tables.h"
#include "tests/fuzz/harness.h"

void dt::fuzz::try_input(std::string_view input) {
  using namespace examples;
  require(is_utf8(printable(input)), "a message is UTF-8");
  accept_or_refuse([&] {
    const std::string text = decode_text(input);
    require(is_utf8(text) && text.find('\r') == std::string::npos, "decoded text is UTF-8 with plain line ends");
    const auto visit = [](const TableRow& row) {
      require(row.fault.empty() || row.cells.empty(), "a row with a fault has no cells");
      for (const auto& [name, cell] : row.cells) {
        require(is_utf8(folded(name)) && (cell.texts.empty() || is_utf8(cell.texts[0])), "cells are UTF-8");
      }
    };
    if (text.starts_with("---")) {
      const std::string last_line = text.substr(text.rfind('\n') + 1);
      static_cast<void>(find_train_split({"a/train-00000-of-00001.parquet", "b/1.png", "b/metadata.csv", last_line},
                                         text, input.size() % 2 == 0 ? "" : "b"));
    } else if (trimmed(text).starts_with('{') || trimmed(text).starts_with('[')) {
      visit_json_rows(text, visit);
    } else {
      visit_csv_rows(text, {"image", "text"}, visit);
    }
  });
}
