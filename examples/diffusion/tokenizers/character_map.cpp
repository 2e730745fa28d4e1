#include "examples/diffusion/tokenizers/character_map.h"

#include <unicode/brkiter.h>
#include <unicode/utext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>

#include "examples/diffusion/tokenizers/files.h"
#include "examples/diffusion/tokenizers/text.h"

namespace dt::diffusion::text {
namespace {

using namespace std::string_literals;

// Debian ships no classes for SentencePiece's protocol buffers, so the few fields that dt sets are written as bytes.
enum ModelField : std::uint8_t { Piece = 1, TrainerSettings = 2, NormalizerSettings = 3 };
constexpr int kPieceText = 1;
constexpr int kNormalizerTable = 2;
const std::string kUnknownPieceType = "\x18\x02";
const std::string kNoByteFallback = "\x98\x02\x00"s;
/// This turns off add_dummy_prefix, remove_extra_whitespaces and escape_whitespaces, which leaves only the table.
const std::string kKeepSpaces = "\x18\x00\x20\x00\x28\x00"s;

/// Encodes a field that holds bytes or a message. A later field overrides or extends an earlier one of its number.
std::string field(int number, std::string_view bytes) {
  std::string encoded(1, static_cast<char>((number << 3) | 2));
  std::size_t size = bytes.size();
  for (; size >= 0x80; size >>= 7U) {
    encoded += static_cast<char>(size | 0x80U);
  }
  return encoded + static_cast<char>(size) + std::string(bytes);
}

/// Finds a field in a message that the library wrote, where all fields before it hold bytes or messages too.
std::string_view find_field(std::string_view message, int number) {
  for (const auto* at = message.begin(); at != message.end();) {
    const int found = static_cast<unsigned char>(*at++) >> 3;
    std::size_t size = 0;
    for (unsigned shift = 0; shift == 0 || (at[-1] & 0x80) != 0; shift += 7) {
      size |= static_cast<std::size_t>(*at++ & 0x7F) << shift;
    }
    if (found == number) {
      return {at, size};
    }
    at += size;
  }
  return {};
}

/// The library follows a table's offsets without checking them, so a damaged one would crash it.
///
/// A table is the size of a double-array trie, the trie, and the replacements. A unit of the trie with its top bit set
/// is the place of a replacement. Any other gives the place of its children, and says in bit 8 whether a key ends.
bool stays_in_bounds(std::string_view table) {
  std::uint32_t bytes = 0;
  table.copy(reinterpret_cast<char*>(&bytes), sizeof bytes);
  if (bytes < sizeof bytes || bytes > table.size() - std::min(table.size(), sizeof bytes)) {
    return table.empty();
  }
  std::vector<std::uint32_t> trie(bytes / sizeof bytes);
  std::memcpy(trie.data(), table.data() + sizeof bytes, trie.size() * sizeof bytes);
  const std::size_t replacement_bytes = table.size() - sizeof bytes - bytes;
  constexpr std::uint32_t kIsValue = 1U << 31U;
  for (std::size_t place = 0; place < trie.size(); ++place) {
    const std::uint32_t unit = trie[place];
    if (place > 0 && (unit & kIsValue) != 0) {
      continue;
    }
    const std::size_t children = place ^ ((unit >> 10U) << ((unit & (1U << 9U)) != 0 ? 8U : 0U));
    const bool ends_key = (unit & (1U << 8U)) != 0;
    if ((children | 0xFFU) >= trie.size() || (ends_key && (trie[children] & ~kIsValue) >= replacement_bytes)) {
      return false;
    }
  }
  return true;
}

std::vector<std::string_view> graphemes(std::string_view input) {
  UErrorCode status = U_ZERO_ERROR;
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size is the next argument.
  const icu::LocalUTextPointer view(utext_openUTF8(nullptr, input.data(), std::ssize(input), &status));
  const std::unique_ptr<icu::BreakIterator> breaks(
      icu::BreakIterator::createCharacterInstance(icu::Locale::getRoot(), status));
  check_icu(status);
  breaks->setText(view.getAlias(), status);
  check_icu(status);
  std::vector<std::string_view> result;
  for (int start = breaks->first(), end = breaks->next(); end != icu::BreakIterator::DONE;
       start = end, end = breaks->next()) {
    result.push_back(input.substr(start, end - start));
  }
  return result;
}

} // namespace

CharacterMap::CharacterMap(const std::string& model, const std::filesystem::path& file) {
  // The table comes last in a file. One that was cut between two pieces keeps this invalid table, and so is refused.
  const std::string before = field(NormalizerSettings, field(kNormalizerTable, "?"));
  const std::string after = field(TrainerSettings, kNoByteFallback) + field(NormalizerSettings, kKeepSpaces);
  if (!model_.LoadFromSerializedProto(before + model + after).ok()) {
    reject(file, "is cut short or damaged, or is not a SentencePiece model");
  }
  if (!stays_in_bounds(find_field(find_field(model_.serialized_model_proto(), NormalizerSettings), kNormalizerTable))) {
    reject(file, "has a damaged normalisation table");
  }
  for (std::size_t code = 0; code < ascii_.size(); ++code) {
    ascii_[code] = look_up(std::string(1, static_cast<char>(code)));
  }
}

std::string CharacterMap::model_around(std::string_view table) {
  // The library requires an unknown piece and an ordinary one.
  return field(Piece, field(kPieceText, "<unk>") + kUnknownPieceType) + field(Piece, field(kPieceText, "a")) +
         field(NormalizerSettings, field(kNormalizerTable, table));
}

// The library of Debian 12 has no call that only normalises, but the pieces of a text spell its normal form.
std::string CharacterMap::look_up(std::string_view text) const {
  std::string normal;
  for (const std::string& piece : model_.EncodeAsPieces(text)) {
    normal += piece;
  }
  return normal;
}

std::string CharacterMap::apply_to_grapheme(std::string_view grapheme) const {
  constexpr std::size_t kLongestWholeGrapheme = 5;
  std::string separately;
  std::size_t length = 0;
  for (const std::string_view character : characters(grapheme)) {
    separately += look_up(character);
    length += character.size();
    // A start of the grapheme is an entry if it becomes something else than its characters alone would.
    const std::string_view start = grapheme.substr(0, length);
    if (grapheme.size() <= kLongestWholeGrapheme && look_up(start) != (start == character ? character : separately)) {
      return look_up(start);
    }
  }
  return separately;
}

std::string CharacterMap::apply(std::string_view input) const {
  std::string result;
  for (const std::string_view grapheme : graphemes(input)) {
    result += grapheme.size() == 1 ? ascii_.at(grapheme.front()) : apply_to_grapheme(grapheme);
  }
  return result;
}

} // namespace dt::diffusion::text
