#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace dt {

[[nodiscard]] bool is_utf8(std::string_view text);

/// Removes the blanks and line ends around a text.
[[nodiscard]] std::string_view trimmed(std::string_view text);

/// These change the letters of ASCII only.
[[nodiscard]] std::string lower_case(std::string_view text);
[[nodiscard]] std::string upper_case(std::string_view text);

/// Puts a text on one line for a message, with control characters and bytes that are not UTF-8 spelled as in "\x1b".
[[nodiscard]] std::string printable(std::string_view text);

/// Quotes a text as one word of a command that the user may paste.
[[nodiscard]] std::string shell_quoted(std::string_view text);

/// Gives a size in the largest binary unit that it fills, as in "1.5 GiB".
[[nodiscard]] std::string format_bytes(std::int64_t bytes);

} // namespace dt
