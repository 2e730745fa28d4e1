#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace dt::diffusion {

/// Turns text into ids as transformers does. Several threads may use it at once.
class Tokenizer {
 public:
  Tokenizer() = default;
  virtual ~Tokenizer() = default;
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;

  /// Returns exactly `length` ids, cut or padded; the end token is always among them. FLUX takes 77 from CLIP and 512
  /// from T5. Throws InputError if `text` is not UTF-8.
  [[nodiscard]] virtual std::vector<std::int64_t> encode(std::string_view text, std::int64_t length) const = 0;

  /// Returns the length that holds all of `text`, start and end tokens included.
  [[nodiscard]] virtual std::int64_t count(std::string_view text) const = 0;

  /// Returns one more than the largest id. The encoder's vocab_size must be at least this.
  [[nodiscard]] virtual std::int64_t vocab_size() const = 0;
};

/// Returns `chunks` times `length` ids for CLIP. Each chunk has its own start token, end token and padding, around the
/// next `length` - 2 tokens of the text.
[[nodiscard]] std::vector<std::int64_t> encode_in_chunks(const Tokenizer& tokenizer, std::string_view text,
                                                         std::int64_t length, std::int64_t chunks);

/// Reads tokenizer.json, or vocab.json and merges.txt, from a folder such as `<pipeline>/tokenizer`.
///
/// The `added` tokens are added as by transformers' add_tokens: their ids follow the folder's last, in order. Throws
/// InputError for one that is blank, or a token already.
[[nodiscard]] std::unique_ptr<Tokenizer> open_clip_tokenizer(const std::filesystem::path& folder,
                                                             const std::vector<std::string>& added = {});

/// Writes that tokenizer into the folder `to`, which transformers opens too. `added` may be empty.
void save_clip_tokenizer(const std::filesystem::path& folder, const std::vector<std::string>& added,
                         const std::filesystem::path& to);

/// Reads tokenizer.json or spiece.model from a folder such as `<pipeline>/tokenizer_2`.
[[nodiscard]] std::unique_ptr<Tokenizer> open_t5_tokenizer(const std::filesystem::path& folder);

/// This serves a dry run that has no vocabulary: every text is one token, all ids are 0, and vocab_size() is
/// 1 + `added`.
[[nodiscard]] std::unique_ptr<Tokenizer> stand_in_tokenizer(std::size_t added = 0);

} // namespace dt::diffusion
