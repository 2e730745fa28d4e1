#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "examples/diffusion/tokenizers/settings.h"
#include "examples/diffusion/tokenizers/tokenizer.h"

namespace dt::diffusion::text {

using Ids = std::vector<std::int64_t>;
using Vocabulary = std::unordered_map<std::string, std::int64_t>;

/// A segmenter is what one kind of tokenizer does to ordinary text.
class Segmenter {
 public:
  Segmenter() = default;
  virtual ~Segmenter() = default;
  Segmenter(const Segmenter&) = delete;
  Segmenter& operator=(const Segmenter&) = delete;

  [[nodiscard]] virtual const Vocabulary& vocabulary() const = 0;
  [[nodiscard]] virtual std::string normalize(std::string_view text) const = 0;
  /// Appends the ids of a normalised text.
  virtual void segment(std::string_view text, Ids& ids) const = 0;
};

/// Adds what the tokenizers share: added tokens, the start and end tokens, cutting and padding.
[[nodiscard]] std::unique_ptr<Tokenizer> make_tokenizer(std::unique_ptr<const Segmenter> segmenter,
                                                        const Settings& settings, bool with_start_token);

} // namespace dt::diffusion::text
