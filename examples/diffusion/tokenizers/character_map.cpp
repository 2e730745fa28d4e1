#include "examples/diffusion/tokenizers/character_map.h"

#include <unicode/brkiter.h>
#include <unicode/utext.h>

#include <cstdint>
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
