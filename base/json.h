#pragma once

#include <nlohmann/json.hpp>

#include <string_view>

namespace dt {

/// It is one of the library's exceptions, so that a reader reports it as it reports a syntax error.
class JsonTooDeep : public nlohmann::json::exception {
 public:
  JsonTooDeep() : nlohmann::json::exception(0, "it is nested more than 64 levels deep") {}
};

/// Parses JSON that comes from outside the program. Throws nlohmann::json::exception.
///
/// The depth is limited because copying and printing a value recurse, and each level costs a hundred times its byte.
[[nodiscard]] nlohmann::json parse_json(std::string_view text);

} // namespace dt
