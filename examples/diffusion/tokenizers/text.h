#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace dt::diffusion::text {

/// Throws InputError, with the offending byte's position, unless `text` is UTF-8.
void require_utf8(std::string_view text);

/// Removes the first character from a text that is not empty, and returns it. A malformed byte gives U+FFFD.
char32_t take_character(std::string_view& text);

/// Returns the last character of a text that is not empty.
[[nodiscard]] char32_t last_character(std::string_view text);

/// Returns each character's bytes.
[[nodiscard]] std::vector<std::string_view> characters(std::string_view text);

void append(std::string& text, char32_t character);

[[nodiscard]] bool is_space(char32_t character);

/// Tells whether a regular expression's \w matches the character.
[[nodiscard]] bool is_word_character(char32_t character);

/// Throws if an ICU call ended in this status.
void check_icu(int status);

} // namespace dt::diffusion::text
