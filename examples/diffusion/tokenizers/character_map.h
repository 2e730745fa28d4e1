#pragma once

#include <sentencepiece_processor.h>

#include <array>
#include <filesystem>
#include <string>
#include <string_view>

namespace dt::diffusion::text {

/// A SentencePiece model's normalisation table, applied as transformers applies it.
///
/// The library looks entries up, but cannot be given a whole text: it takes the longest entry at each position, where
/// transformers replaces a short grapheme by its shortest entry. U+00AA U+0301 is "á" to one and "a" to the other.
class CharacterMap {
 public:
  /// `model` is the contents of a spiece.model, and `file` is for messages. Throws InputError if it is damaged.
  CharacterMap(const std::string& model, const std::filesystem::path& file);

  /// Makes the least model that carries `table`, which is how a tokenizer.json holds it.
  [[nodiscard]] static std::string model_around(std::string_view table);

  [[nodiscard]] const sentencepiece::SentencePieceProcessor& model() const { return model_; }
  [[nodiscard]] std::string apply(std::string_view input) const;

 private:
  [[nodiscard]] std::string look_up(std::string_view text) const;
  [[nodiscard]] std::string apply_to_grapheme(std::string_view grapheme) const;

  sentencepiece::SentencePieceProcessor model_;
  std::array<std::string, 128> ascii_; // Most graphemes are one of these, and a call to the library is slow.
};

} // namespace dt::diffusion::text
