#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace dt {

/// dt_launch passes --text_encoding on in this variable.
inline constexpr const char* kTextEncodingVariable = "DT_TEXT_ENCODING";
/// The files of a model, and others that programs wrote, are in this encoding whatever the user's own are in.
inline constexpr const char* kUtf8 = "UTF-8";

/// Returns the encoding of the files that the user wrote. Throws InputError if there is none of that name.
[[nodiscard]] std::string text_encoding();

/// Decodes by the byte order mark if there is one, and otherwise by `encoding`. The result is UTF-8, with "\n" for
/// every line's end. Throws InputError with the cause alone, which names the line.
[[nodiscard]] std::string decode_text(std::string_view bytes, const std::string& encoding = text_encoding());

/// Reads and decodes a file. Throws InputError naming it, at once if it is larger than `most_bytes`.
[[nodiscard]] std::string read_text(const std::filesystem::path& path, std::int64_t most_bytes,
                                    const std::string& encoding = text_encoding());

} // namespace dt
