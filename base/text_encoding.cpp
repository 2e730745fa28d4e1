#include "base/text_encoding.h"

#include <unicode/ucnv.h>

#include <algorithm>
#include <array>

#include "base/environment.h"
#include "base/files.h"
#include "base/text.h"
#include "dt/errors.h"

namespace dt {
namespace {

constexpr std::string_view kByteOrderMark = "\uFEFF";
constexpr const char* kSomeEncodings = "shift_jis, gbk, windows-1250, windows-1252 or utf-16le";

icu::LocalUConverterPointer open_converter(const std::string& encoding) {
  UErrorCode status = U_ZERO_ERROR;
  icu::LocalUConverterPointer converter(ucnv_open(encoding.c_str(), &status));
  ucnv_setToUCallBack(converter.getAlias(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr, &status);
  if (U_FAILURE(status) != 0) {
    throw InputError("--text_encoding cannot be \"" + printable(encoding) +
                     "\": pass the name of an encoding, such as utf-8, " + kSomeEncodings + ".");
  }
  return converter;
}

/// Stops at the first bytes that are wrong, and puts a zero in their place.
std::string to_utf8(std::string_view bytes, const std::string& encoding) {
  const icu::LocalUConverterPointer from = open_converter(encoding);
  const icu::LocalUConverterPointer to = open_converter(kUtf8);
  std::string text;
  std::array<char, 1 << 14> piece{};
  std::array<UChar, 1 << 10> pivot{};
  UChar* pivot_begin = pivot.begin();
  UChar* pivot_end = pivot.begin();
  const char* source = bytes.begin();
  UErrorCode status = U_ZERO_ERROR;
  for (bool more = !bytes.empty(); more; more = status == U_BUFFER_OVERFLOW_ERROR) {
    char* piece_end = piece.begin();
    status = U_ZERO_ERROR;
    ucnv_convertEx(to.getAlias(), from.getAlias(), &piece_end, piece.end(), &source, bytes.end(), pivot.begin(),
                   &pivot_begin, &pivot_end, pivot.end(), /*reset=*/0, /*flush=*/1, &status);
    text.append(piece.begin(), piece_end);
  }
  if (U_FAILURE(status) != 0) {
    // The last lines before the fault are still in the pivot, and only their ends matter now.
    std::for_each(pivot_begin, pivot_end, [&](UChar unit) { text += unit < 0x80 ? static_cast<char>(unit) : '?'; });
    text += '\0';
  }
  return text;
}

/// Any line may start with a byte order mark, since a list may have been put together from several files.
std::string with_plain_lines(std::string_view text) {
  std::string lines;
  lines.reserve(text.size());
  while (!text.empty()) {
    while (text.starts_with(kByteOrderMark)) {
      text.remove_prefix(kByteOrderMark.size());
    }
    const std::string_view line(text.begin(),
                                std::ranges::find_if(text, [](char c) { return c == '\n' || c == '\r'; }));
    lines += line;
    text.remove_prefix(line.size());
    if (!text.empty()) {
      lines += '\n';
      // A CRLF that has been through Windows' text mode again is "\r\r\n".
      text.remove_prefix(text.starts_with("\r\r\n") ? 3 : text.starts_with("\r\n") ? 2 : 1);
    }
  }
  return lines;
}

} // namespace

std::string text_encoding() {
  std::string encoding = is_set(kTextEncodingVariable) ? environment_variable(kTextEncodingVariable) : kUtf8;
  open_converter(encoding);
  return encoding;
}

std::string decode_text(std::string_view bytes, const std::string& encoding) {
  if (is_git_lfs_pointer(bytes)) {
    throw InputError("it is a Git LFS pointer, whose file `git lfs pull` fetches");
  }
  if (bytes.starts_with("{\\rtf")) {
    throw InputError("it is rich text (RTF). Save it as plain text");
  }
  UErrorCode status = U_ZERO_ERROR;
  const std::string start(bytes.substr(0, 4));
  const char* marked = ucnv_detectUnicodeSignature(start.data(), static_cast<int>(start.size()), nullptr, &status);
  const std::string used = marked != nullptr ? marked : encoding;
  std::string text = with_plain_lines(to_utf8(bytes, used));
  if (const auto fault = std::ranges::find(text, '\0'); fault != text.end()) {
    const std::string line = std::to_string(std::count(text.begin(), fault, '\n') + 1);
    throw InputError("it is not text in " + used + " at line " + line + ". Save it as UTF-8" +
                     (marked != nullptr
                          ? "; its byte order mark overrules --text_encoding"
                          : std::string(", or pass --text_encoding with its encoding, such as ") + kSomeEncodings));
  }
  if (text.ends_with('\x1a')) { // Windows' `copy a+b` adds this mark at the end.
    text.pop_back();
  }
  return text;
}

std::string read_text(const std::filesystem::path& path, std::int64_t most_bytes, const std::string& encoding) {
  const InputFile file(path);
  const std::string failure = "cannot read " + printable(path.string()) + ": ";
  if (file.size() > most_bytes) {
    throw InputError(failure + "it is larger than the limit of " + std::to_string(most_bytes) + " bytes.");
  }
  const std::string bytes = file.head(most_bytes);
  try {
    return decode_text(bytes, encoding);
  } catch (const InputError& error) {
    throw InputError(failure + error.what() + ".");
  }
}

} // namespace dt
