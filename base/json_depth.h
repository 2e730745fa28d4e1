#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace dt {

/// To ask before parsing, where each level would cost a hundred times its one byte.
[[nodiscard]] inline bool nests_deeper_than(std::int64_t levels, std::string_view json) {
  std::int64_t depth = 0;
  bool quoted = false;
  for (std::size_t index = 0; index < json.size() && depth <= levels; ++index) {
    const char letter = json[index];
    if (letter == '"') {
      quoted = !quoted;
    } else if (quoted) {
      index += letter == '\\' ? 1 : 0;
    } else if (letter == '[' || letter == '{') {
      ++depth;
    } else if (letter == ']' || letter == '}') {
      --depth;
    }
  }
  return depth > levels;
}

} // namespace dt
