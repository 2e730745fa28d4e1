#include "examples/diffusion/tokenizers/text.h"

#include <unicode/uchar.h>
#include <unicode/unistr.h>
#include <unicode/utf8.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>

#include "dt/errors.h"

namespace dt::diffusion::text {
namespace {

/// Removes and returns the first character, or a negative number for a malformed sequence.
UChar32 decode(std::string_view& text) {
  const auto available = static_cast<std::int32_t>(std::min<std::size_t>(text.size(), U8_MAX_LENGTH));
  std::int32_t used = 0;
  UChar32 character = 0;
  // NOLINTNEXTLINE(bugprone-inc-dec-in-conditions): within ICU's macro.
  U8_NEXT(text.data(), used, available, character);
  text.remove_prefix(used);
  return character;
}

} // namespace

void require_utf8(std::string_view text) {
  for (std::string_view rest = text; !rest.empty();) {
    const std::size_t position = text.size() - rest.size();
    if (decode(rest) < 0) {
      throw InputError("a caption or prompt is not UTF-8 at byte " + std::to_string(position) + ", after \"" +
                       std::string(text.substr(0, position)) +
                       "\". Give it in UTF-8: --text_encoding applies to files, not to the command line.");
    }
  }
}

char32_t take_character(std::string_view& text) {
  const UChar32 character = decode(text);
  return character < 0 ? U'\uFFFD' : static_cast<char32_t>(character);
}

char32_t last_character(std::string_view text) {
  std::size_t start = text.size() - 1;
  while (start > 0 && U8_IS_TRAIL(text[start])) {
    --start;
  }
  text.remove_prefix(start);
  return take_character(text);
}

std::vector<std::string_view> characters(std::string_view text) {
  std::vector<std::string_view> result;
  while (!text.empty()) {
    const std::string_view before = text;
    decode(text);
    result.push_back(before.substr(0, before.size() - text.size()));
  }
  return result;
}

void append(std::string& text, char32_t character) {
  icu::UnicodeString(static_cast<UChar32>(character)).toUTF8String(text);
}

bool is_space(char32_t character) {
  return u_isUWhiteSpace(static_cast<UChar32>(character)) != 0;
}

bool is_word_character(char32_t character) {
  const auto point = static_cast<UChar32>(character);
  return u_isUAlphabetic(point) != 0 || u_hasBinaryProperty(point, UCHAR_JOIN_CONTROL) != 0 ||
         (U_GET_GC_MASK(point) & (U_GC_M_MASK | U_GC_ND_MASK | U_GC_PC_MASK)) != 0;
}

void check_icu(int status) {
  if (status > U_ZERO_ERROR) {
    throw std::runtime_error(std::string("ICU failed while tokenising: ") +
                             u_errorName(static_cast<UErrorCode>(status)));
  }
}

} // namespace dt::diffusion::text
