#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace dt {

/// Returns the candidate that `word` most likely misspells or abbreviates, if any is close.
[[nodiscard]] std::optional<std::string> nearest(std::string_view word, std::span<const std::string> candidates);

} // namespace dt
