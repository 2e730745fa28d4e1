#include "base/json.h"

namespace dt {

nlohmann::json parse_json(std::string_view text) {
  using nlohmann::json;
  constexpr int kDeepest = 64;
  // The pass with the callback keeps nothing. If it kept the values, the library would search the enclosing list at
  // the end of each object, which takes quadratic time.
  std::ignore = json::parse(text, [](int depth, json::parse_event_t event, const json& /*value*/) {
    if (depth >= kDeepest &&
        (event == json::parse_event_t::object_start || event == json::parse_event_t::array_start)) {
      throw JsonTooDeep();
    }
    return false;
  });
  return json::parse(text);
}

} // namespace dt
