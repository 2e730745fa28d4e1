#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "examples/data/notes.h"
#include "examples/data/problems.h"
#include "examples/data/record.h"

namespace dt::examples {

struct CaptionOptions {
  /// This is the caption of an image that has no other, and what "[trigger]" and "[name]" stand for.
  std::optional<std::string> prompt;
  /// Every caption gets these words before it and after it.
  std::string prefix;
  std::string suffix;
  /// Each use of a caption draws one of its lines, and one alternative of each "{red|blue}".
  bool wildcards = false;

  /// A caption's tags are its parts between commas. The first `kept_tags` are neither moved nor dropped.
  bool shuffle = false;
  double tag_dropout = 0;
  std::size_t kept_tags = 0;

  /// This is the chance that a sample is shown with an empty caption.
  double dropout = 0;
};

/// Gives every record its final captions, of which each use draws one. Notes what other trainers would read otherwise.
void complete_captions(std::span<Record> records, const CaptionOptions& options, Problems& problems, Notes& notes);

/// Puts the prompt, if there is one, in the place of each placeholder.
[[nodiscard]] std::string with_trigger(std::string text, const CaptionOptions& options);

/// Says whether vary_caption can give more than one text, so that no cache can hold its encodings.
[[nodiscard]] bool caption_varies(std::string_view caption, const CaptionOptions& options);

/// Gives the text of one use: wildcards are drawn, and then tags are shuffled and dropped. It depends on `seed` alone.
[[nodiscard]] std::string vary_caption(std::string_view caption, const CaptionOptions& options, std::uint64_t seed);

} // namespace dt::examples
