#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace dt::diffusion::text {

/// A string that is one token wherever the text holds it. Its "lstrip" and "rstrip" are not kept: both tokenizers drop
/// white space anyway.
struct AddedToken {
  std::string content;
  /// The token is sought in the normalised text, not in the original.
  bool normalized = false;
  /// The token is not taken from within a word.
  bool single_word = false;

  bool operator==(const AddedToken&) const = default;
};

/// Settings hold what a tokenizer's small files say, merged with the precedence that transformers gives them.
struct Settings {
  /// The key is a role, such as "pad_token".
  std::map<std::string, AddedToken> special;
  /// Those that the vocabulary lacks are numbered in this order. The special tokens are among them.
  std::vector<AddedToken> added;
  /// A T5 tokenizer has this many sentinels, named <extra_id_0> and so on.
  int extra_ids = 100;
};

/// `class_name` is transformers' class for this tokenizer, and `defaults` are its special tokens.
[[nodiscard]] Settings read_settings(const std::filesystem::path& folder, const std::string& class_name,
                                     std::map<std::string, AddedToken> defaults);

} // namespace dt::diffusion::text
