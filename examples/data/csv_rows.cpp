#include <algorithm>
#include <set>

#include "base/text.h"
#include "dt/errors.h"
#include "examples/data/names.h"
#include "examples/data/tables.h"

namespace dt::examples {
namespace {

constexpr std::string_view kSeparators = ",;\t|";
constexpr std::size_t kLongestRow = 1 << 20;
constexpr std::size_t kMostColumns = 1024;
// A title and notes may stand above the header.
constexpr int kRowsSearchedForHeader = 32;

struct CsvRow {
  std::size_t line = 0;
  /// The blanks around each cell are gone.
  std::vector<std::string> cells;
  std::string fault;

  /// Spreadsheets pad rows with empty cells.
  [[nodiscard]] std::size_t filled() const {
    return cells.rend() - std::find_if(cells.rbegin(), cells.rend(), [](const auto& cell) { return !cell.empty(); });
  }
};

/// Reads RFC 4180, but blanks may surround a cell, and a quote inside a cell that starts with none is a letter.
class CsvReader {
 public:
  CsvReader(std::string_view text, char separator) : unread_(text), separator_(separator) {}

  /// Passes over empty rows. A row with a fault ends with its first line, so that the rows after it are still read.
  std::optional<CsvRow> next() {
    while (!unread_.empty()) {
      CsvRow row{.line = line_};
      std::string_view rest = unread_.substr(0, kLongestRow + 1);
      const std::size_t offered = rest.size();
      read_cells(rest, row);
      std::size_t length = offered - rest.size();
      if (length > kLongestRow && row.fault.empty()) {
        row.fault = "the row is longer than the limit of 1 MiB.";
      }
      length = std::min(row.fault.empty() ? length : unread_.find('\n'), unread_.size() - 1) + 1;
      line_ += std::ranges::count(unread_.substr(0, length), '\n');
      unread_.remove_prefix(length);
      if (row.filled() > 0 || !row.fault.empty()) {
        return row;
      }
    }
    return std::nullopt;
  }

 private:
  /// Stops at the row's end.
  void read_cells(std::string_view& rest, CsvRow& row) const {
    const std::string ends = {separator_, '\n'};
    while (row.cells.size() < kMostColumns) {
      rest.remove_prefix(std::min(rest.size(), rest.find_first_not_of(' ')));
      const bool quoted = rest.starts_with('"');
      std::string inside;
      if (quoted && !read_quoted(rest, inside)) {
        row.fault = R"(a quote is never closed. Put the whole cell in quotes, and write "" for a quote inside it.)";
        return;
      }
      const std::string_view bare = rest.substr(0, rest.find_first_of(ends));
      rest.remove_prefix(bare.size());
      if (quoted && !trimmed(bare).empty()) {
        row.fault = R"(a cell goes on after its closing quote. Put all of it in quotes, and write "" for one inside.)";
        return;
      }
      row.cells.emplace_back(trimmed(quoted ? inside : bare));
      if (!rest.starts_with(separator_)) {
        return;
      }
      rest.remove_prefix(1);
    }
    row.fault = "the row has more than 1024 cells. Remove the columns that are not needed.";
  }

  static bool read_quoted(std::string_view& rest, std::string& inside) {
    for (bool first = true; rest.starts_with('"'); first = false) {
      const std::size_t end = rest.find('"', 1);
      if (end == std::string_view::npos) {
        return false;
      }
      inside += first ? rest.substr(1, end - 1) : rest.substr(0, end);
      rest.remove_prefix(end + 1);
    }
    return true;
  }

  std::string_view unread_;
  char separator_;
  std::size_t line_ = 1;
};

/// Holds a header, and a reader that stands after it.
struct Start {
  CsvRow header;
  CsvReader reader;
  std::ptrdiff_t known = 0;
};

std::optional<Start> find_start(std::string_view text, const std::vector<std::string>& known_names) {
  std::set<std::string> known;
  for (const std::string& name : known_names) {
    known.insert(folded_column(name));
  }
  const auto merit = [](const Start& start) { return std::pair(start.known, start.header.filled()); };
  std::optional<Start> best;
  for (const char separator : kSeparators) {
    CsvReader reader(text, separator);
    for (int i = 0; i < kRowsSearchedForHeader; ++i) {
      const std::optional<CsvRow> row = reader.next();
      if (!row) {
        break;
      }
      const Start start{*row, reader, std::ranges::count_if(row->cells, [&](const std::string& cell) {
                          return known.contains(folded_column(cell));
                        })};
      const bool better = !best || (i == 0 ? merit(start) > merit(*best) : start.known > best->known);
      if (row->fault.empty() && better) {
        best = start;
      }
    }
  }
  return best;
}

TableRow under_header(const CsvRow& row, const CsvRow& header) {
  TableRow result{.number = row.line, .fault = row.fault};
  const std::size_t columns = header.cells.size();
  // Under a header's padding, text is the rest of a caption whose separator was not quoted.
  const bool too_many = row.filled() > header.filled();
  if (result.fault.empty() && (too_many || row.cells.size() < header.filled())) {
    result.fault = "it has " + std::to_string(too_many ? row.filled() : row.cells.size()) + " cells, and the header " +
                   std::to_string(header.filled()) +
                   (too_many ? ". Put quotes around a cell that holds the separator." : ". Fill it in, or remove it.");
  }
  for (std::size_t i = 0; result.fault.empty() && i < std::min(columns, row.cells.size()); ++i) {
    if (header.cells[i].empty()) {
      continue;
    }
    if (const auto [cell, added] = result.cells.insert({header.cells[i], {.texts = {row.cells[i]}}}); !added) {
      cell->second = {.kind = "two values, as the header has its name twice"};
    }
  }
  return result;
}

} // namespace

void visit_csv_rows(std::string_view text, const std::vector<std::string>& known_names, const RowVisitor& visit) {
  std::optional<Start> start = find_start(text, known_names);
  if (!start) {
    if (trimmed(text).empty()) {
      return;
    }
    throw InputError("it has no header that can be read. Its first row must name the columns.");
  }
  while (const std::optional<CsvRow> row = start->reader.next()) {
    if (row->cells != start->header.cells) { // Files that were joined repeat it.
      visit(under_header(*row, start->header));
    }
  }
}

} // namespace dt::examples
