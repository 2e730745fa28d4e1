#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace dt::diffusion {

/// Turns text into ids as transformers does. Safe to use from several threads.
class Tokenizer {
 public:
  Tokenizer() = default;
  virtual ~Tokenizer() = default;
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;

  /// Exactly `length` ids, cut or padded; the end token is always among them. FLUX takes 77 from CLIP and 512 from T5.
  /// Throws InputError if `text` is not UTF-8.
  [[nodiscard]] virtual std::vector<std::int64_t> encode(std::string_view text, std::int64_t length) const = 0;

  /// The length that holds all of `text`, start and end tokens included.
  [[nodiscard]] virtual std::int64_t count(std::string_view text) const = 0;

  /// One more than the largest id. The encoder's vocab_size must be at least this.
  [[nodiscard]] virtual std::int64_t vocab_size() const = 0;
};

/// Reads tokenizer.json, or vocab.json and merges.txt, from a folder such as `<pipeline>/tokenizer`.
[[nodiscard]] std::unique_ptr<Tokenizer> open_clip_tokenizer(const std::filesystem::path& folder);

/// The same with `added` tokens, as by transformers' add_tokens: their ids follow the folder's last, in order. Throws
/// InputError for one that is blank, or a token already.
[[nodiscard]] std::unique_ptr<Tokenizer> open_extended_clip_tokenizer(const std::filesystem::path& folder,
                                                                      const std::vector<std::string>& added);

/// Writes that tokenizer into the folder `to`, which transformers opens too. `added` may be empty.
void save_clip_tokenizer(const std::filesystem::path& folder, const std::vector<std::string>& added,
                         const std::filesystem::path& to);

/// Reads tokenizer.json or spiece.model from a folder such as `<pipeline>/tokenizer_2`.
[[nodiscard]] std::unique_ptr<Tokenizer> open_t5_tokenizer(const std::filesystem::path& folder);

/// For a dry run that has no vocabulary: every text is one token, and all ids are 0. Its vocab_size() is 1 + `added`.
[[nodiscard]] std::unique_ptr<Tokenizer> stand_in_tokenizer(std::size_t added = 0);

/// Writes a small tokenizer, which transformers loads too, in which each of `words` (lower-case letters) is one token.
/// The end token has the largest id, so ClipOptions::eos_token_id is vocab_size() - 1.
void write_clip_tokenizer(const std::filesystem::path& folder, const std::vector<std::string>& words,
                          std::int64_t model_max_length = 77);

/// Writes a small tokenizer, which transformers loads too, in which each of `words` is one token.
void write_t5_tokenizer(const std::filesystem::path& folder, const std::vector<std::string>& words,
                        std::int64_t model_max_length = 512);

} // namespace dt::diffusion
