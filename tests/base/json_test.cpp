#include "base/json.h"

#include <gtest/gtest.h>

namespace dt {
namespace {

TEST(ParseJson, TakesSixtyFourLevelsAndNoMore) {
  const auto nested = [](int levels) {
    return std::string(levels - 1, '[') + R"({"[[":1})" + std::string(levels - 1, ']');
  };
  EXPECT_EQ(parse_json(nested(64)).dump(), nested(64));
  EXPECT_THROW(std::ignore = parse_json(nested(65)), JsonTooDeep);
  EXPECT_THROW(std::ignore = parse_json(std::string(1'000'000, '[')), JsonTooDeep);
  EXPECT_THROW(std::ignore = parse_json("[1,]"), nlohmann::json::parse_error);
}

} // namespace
} // namespace dt
