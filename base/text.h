#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

namespace dt {

/// Gives UTF-8 with "\n" for every line's end, from text as editors save it: UTF-8, UTF-16, UTF-32 or Windows-1252,
/// with or without a byte order mark. Throws InputError with the cause alone, such as "it is not text".
[[nodiscard]] std::string decode_text(std::string_view bytes);

/// Reads and decodes a file. Throws InputError naming it, at once if it is larger than `most_bytes`.
[[nodiscard]] std::string read_text(const std::filesystem::path& path, std::size_t most_bytes);

[[nodiscard]] bool is_utf8(std::string_view text);

/// Without the blanks and line ends around it.
[[nodiscard]] std::string_view trimmed(std::string_view text);

/// Changes the letters of ASCII only.
[[nodiscard]] std::string lower_case(std::string_view text);

/// For a message: on one line, with control characters and bytes that are not UTF-8 spelled out as in "\x1b".
[[nodiscard]] std::string printable(std::string_view text);

} // namespace dt
