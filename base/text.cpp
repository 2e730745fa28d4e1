#include "base/text.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <fstream>
#include <optional>
#include <system_error>

#include "base/git_lfs.h"
#include "dt/errors.h"

namespace dt {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kUtf8Mark = "\xef\xbb\xbf";
constexpr const char* kNotText = "it is not text. Save it as plain text in UTF-8";

/// What Windows-1252 has from 0x80 to 0x9f, with 0 where it has nothing. The rest is Latin-1.
constexpr std::array<char16_t, 32> kWindowsExtras = {0x20ac, 0,      0x201a, 0x0192, 0x201e, 0x2026, 0x2020, 0x2021,
                                                     0x02c6, 0x2030, 0x0160, 0x2039, 0x0152, 0,      0x017d, 0,
                                                     0,      0x2018, 0x2019, 0x201c, 0x201d, 0x2022, 0x2013, 0x2014,
                                                     0x02dc, 0x2122, 0x0161, 0x203a, 0x0153, 0,      0x017e, 0x0178};

struct WideForm {
  std::size_t unit_bytes;
  bool big_endian;
};

std::uint8_t byte_at(std::string_view text, std::size_t place) {
  return static_cast<std::uint8_t>(text[place]);
}

bool is_character(char32_t code) {
  return code <= 0x10ffff && (code < 0xd800 || code > 0xdfff);
}

void append(std::string& text, char32_t code) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  const int following = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>((0xff80U >> following) | (code >> (6 * following)));
  for (int i = following - 1; i >= 0; --i) {
    text += static_cast<char>(0x80 | ((code >> (6 * i)) & 0x3f));
  }
}

/// The bytes of the UTF-8 character that `text` starts with, or 0 if it starts with none.
std::size_t character_length(std::string_view text) {
  constexpr std::array<char32_t, 5> kLeast = {0, 0, 0x80, 0x800, 0x10000};
  const std::uint8_t lead = byte_at(text, 0);
  if (lead < 0x80) {
    return 1;
  }
  const std::size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  if (lead < 0xc0 || lead >= 0xf8 || text.size() < length) {
    return 0;
  }
  char32_t code = lead & (0x7fU >> length);
  for (std::size_t i = 1; i < length; ++i) {
    if ((byte_at(text, i) & 0xc0) != 0x80) {
      return 0;
    }
    code = (code << 6) | (byte_at(text, i) & 0x3f);
  }
  return code >= kLeast[length] && is_character(code) ? length : 0;
}

std::optional<WideForm> wide_form_of(std::string_view bytes) {
  if (bytes.starts_with("\xff\xfe\0\0"sv) || bytes.starts_with("\0\0\xfe\xff"sv)) {
    return WideForm{4, bytes[0] == 0};
  }
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) {
    return WideForm{2, bytes[0] == '\xfe'};
  }
  // Without a mark, UTF-16 shows in the zeros that make up half of every Latin letter.
  std::array<std::size_t, 2> zeros{};
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    zeros[i % 2] += bytes[i] == 0 ? 1 : 0;
  }
  if (std::max(zeros[0], zeros[1]) > bytes.size() / 4) {
    return WideForm{2, zeros[0] > zeros[1]};
  }
  return std::nullopt;
}

std::string from_wide(std::string_view bytes, WideForm form) {
  const auto take = [&] {
    if (bytes.size() < form.unit_bytes) {
      throw InputError("it is UTF-16 or UTF-32 that is cut short or mixed with other text. Save it again in UTF-8");
    }
    char32_t unit = 0;
    for (std::size_t i = 0; i < form.unit_bytes; ++i) {
      unit = (unit << 8) | byte_at(bytes, form.big_endian ? i : form.unit_bytes - 1 - i);
    }
    bytes.remove_prefix(form.unit_bytes);
    return unit;
  };
  std::string text;
  while (!bytes.empty()) {
    char32_t code = take();
    if (form.unit_bytes == 2 && code >= 0xd800 && code < 0xdc00) {
      const char32_t low = take();
      code = low >= 0xdc00 && low <= 0xdfff ? 0x10000 + ((code - 0xd800) << 10) + (low - 0xdc00) : code;
    }
    if (!is_character(code)) {
      throw InputError(kNotText);
    }
    append(text, code);
  }
  return text;
}

/// A line is taken for Windows-1252 only if that makes sense of it. Shift JIS, GBK and the Cyrillic code pages show
/// in long runs of high bytes, which Western words do not have; and damaged UTF-8 in its commonest characters.
void append_windows_line(std::string& text, std::string_view line, std::size_t number) {
  constexpr int kLongestRun = 3;
  int run = 0;
  for (std::size_t i = 0; i < line.size(); ++i) {
    const std::uint8_t byte = byte_at(line, i);
    const char32_t code = byte >= 0x80 && byte < 0xa0 ? kWindowsExtras[byte - 0x80] : byte;
    run = byte < 0x80 ? 0 : run + 1;
    const bool is_utf8_here = (byte == 0xc3 || byte == 0xe2) && character_length(line.substr(i)) > 0;
    if (code == 0 || run > kLongestRun || is_utf8_here) {
      throw InputError("line " + std::to_string(number) + " is neither UTF-8 nor Windows-1252. Save it in UTF-8");
    }
    append(text, code);
  }
}

/// Line by line, since a list that was put together from several files may have both encodings.
std::string from_narrow(std::string_view bytes) {
  std::string text;
  text.reserve(bytes.size());
  for (std::size_t number = 1; !bytes.empty(); ++number) {
    const auto end = static_cast<std::size_t>(
        std::ranges::find_if(bytes, [](char c) { return c == '\n' || c == '\r'; }) - bytes.begin());
    std::string_view line = bytes.substr(0, end);
    while (line.starts_with(kUtf8Mark)) {
      line.remove_prefix(kUtf8Mark.size());
    }
    if (is_utf8(line)) {
      text += line;
    } else {
      append_windows_line(text, line, number);
    }
    bytes.remove_prefix(end);
    if (!bytes.empty()) {
      text += '\n';
      // A CRLF that has been through Windows' text mode again is "\r\r\n".
      bytes.remove_prefix(bytes.starts_with("\r\r\n") ? 3 : bytes.starts_with("\r\n") ? 2 : 1);
    }
  }
  return text;
}

} // namespace

std::string decode_text(std::string_view bytes) {
  if (is_git_lfs_pointer(bytes)) {
    throw InputError("it is a Git LFS pointer, whose file `git lfs pull` fetches");
  }
  if (bytes.starts_with("{\\rtf")) {
    throw InputError("it is rich text (RTF). Save it as plain text");
  }
  std::string widened;
  if (const auto form = wide_form_of(bytes)) {
    bytes = widened = from_wide(bytes, *form);
  }
  if (bytes.ends_with('\x1a')) { // The end mark that Windows' `copy a+b` adds.
    bytes.remove_suffix(1);
  }
  if (bytes.find('\0') != std::string_view::npos) {
    throw InputError(kNotText);
  }
  return from_narrow(bytes);
}

std::string read_text(const std::filesystem::path& path, std::size_t most_bytes) {
  const auto failure = [&](const std::string& cause) {
    return InputError("cannot read " + printable(path.string()) + ": " + cause + ".");
  };
  const std::string too_large = "it is larger than the limit of " + std::to_string(most_bytes) + " bytes";
  std::error_code unsized;
  if (const auto size = std::filesystem::file_size(path, unsized); !unsized && size > most_bytes) {
    throw failure(too_large);
  }
  // In pieces, so that a pipe will do.
  std::ifstream file(path, std::ios::binary);
  std::string bytes;
  std::array<char, 1 << 14> piece{};
  while (file.read(piece.data(), piece.size()).gcount() > 0) {
    bytes.append(piece.data(), static_cast<std::size_t>(file.gcount()));
    if (bytes.size() > most_bytes) {
      throw failure(too_large);
    }
  }
  if (!file.eof()) {
    throw failure(std::generic_category().message(errno));
  }
  try {
    return decode_text(bytes);
  } catch (const InputError& error) {
    throw failure(error.what());
  }
}

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const std::size_t length = character_length(text);
    if (length == 0) {
      return false;
    }
    text.remove_prefix(length);
  }
  return true;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\n\r";
  const std::size_t first = text.find_first_not_of(kBlanks);
  return first == std::string_view::npos ? ""sv : text.substr(first, text.find_last_not_of(kBlanks) + 1 - first);
}

std::string lower_case(std::string_view text) {
  std::string lowered(text);
  for (char& c : lowered) {
    c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  }
  return lowered;
}

std::string printable(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string shown;
  while (!text.empty()) {
    const std::uint8_t lead = byte_at(text, 0);
    const std::size_t length = character_length(text);
    if (length == 0 || lead < 0x20 || lead == 0x7f) {
      shown += {'\\', 'x', kDigits[lead >> 4], kDigits[lead & 0xf]};
    } else {
      shown += text.substr(0, length);
    }
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return shown;
}

} // namespace dt
