#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/json.h"
#include "base/text.h"
#include "dt/errors.h"
#include "examples/data/tables.h"

namespace dt::examples {
namespace {

using nlohmann::json;

constexpr std::size_t kLongestLine = 16 << 20;

json parse(std::string_view text, std::string_view remedy) {
  try {
    return parse_json(text);
  } catch (const JsonTooDeep& error) {
    throw InputError(std::string(error.what()) + ". Leave that column out.");
  } catch (const json::parse_error& error) {
    const std::string_view before = text.substr(0, error.byte);
    const auto line = std::ranges::count(before, '\n') + 1;
    const bool escape = std::string_view(error.what()).find("backslash") != std::string_view::npos;
    throw InputError("the JSON breaks off or is wrong at " +
                     (line > 1 ? "line " + std::to_string(line) : "byte " + std::to_string(error.byte)) + ". " +
                     std::string(escape ? R"(In a path, write / or \\ for each \.)" : remedy));
  } catch (const json::out_of_range&) {
    throw InputError("a number is too large for JSON. Put it in quotes.");
  }
}

Cell cell_of(const json& value) {
  if (value.is_string()) {
    return {.texts = {value.get<std::string>()}};
  }
  if (value.is_array() && !value.empty() && std::all_of(value.begin(), value.end(), std::mem_fn(&json::is_string))) {
    return {.texts = value.get<std::vector<std::string>>(), .is_list = true, .kind = "a list"};
  }
  if (!value.is_object()) {
    const char* list = value.empty() ? "an empty list" : "a list that is not all text";
    return {.kind = value.is_null() ? "null" : value.is_array() ? list : std::string("a ") + value.type_name()};
  }
  Cell cell{.kind = "an object"};
  if (const auto path = value.find("path"); path != value.end() && path->is_string()) {
    cell.texts = {path->get<std::string>()};
    cell.kind = "an image";
  }
  const auto is_count = [&](const char* key) { return value.contains(key) && value[key].is_number_unsigned(); };
  if (is_count("offset") && is_count("size")) {
    cell.embedded = {value["offset"].get<std::int64_t>(), value["size"].get<std::int64_t>()};
    cell.kind = "an image";
  }
  return cell;
}

TableRow row_of(const json& object, std::size_t number) {
  TableRow row{.number = number};
  if (!object.is_object()) {
    row.fault = std::string("it holds a JSON ") + object.type_name() + ". Each row must be one object.";
    return row;
  }
  for (auto member = object.begin(); member != object.end(); ++member) {
    row.cells[member.key()] = cell_of(member.value());
  }
  return row;
}

TableRow parse_line(std::string_view line, std::size_t number) {
  if (line.size() > kLongestLine) {
    return {.number = number, .fault = "it is longer than the limit of 16 MiB. Put each object on a line of its own."};
  }
  try {
    return row_of(parse(line, "Each line must hold one whole object, in plain double quotes, with no comma after it."),
                  number);
  } catch (const InputError& error) {
    return {.number = number, .fault = error.what()};
  }
}

} // namespace

void visit_json_rows(std::string_view text, const RowVisitor& visit) {
  if (trimmed(text).starts_with('[')) {
    std::size_t number = 0;
    for (const json& item : parse(text, "Give one array of objects, or one object a line with no brackets.")) {
      visit(row_of(item, ++number));
    }
    return;
  }
  if (trimmed(text).starts_with("{\n")) {
    throw InputError("its objects are spread over several lines. Put each on one line, as `jq -c .` does.");
  }
  for (std::size_t number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
    if (!trimmed(line).empty()) {
      visit(parse_line(line, number));
    }
  }
}

} // namespace dt::examples
