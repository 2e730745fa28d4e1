// An input is a tokenizer's folder with a file "caption". It reaches spiece.model, the character map, tokenizer.json,
// merges.txt, the settings, and the splitting of text.

#include <algorithm>

#include "base/text.h"
#include "examples/diffusion/tokenizers/character_map.h"
#include "examples/diffusion/tokenizers/tokenizer.h"
#include "tests/fuzz/harness.h"

void dt::fuzz::try_input(std::string_view input) {
  Files files = files_in(input);
  const std::string caption = files["caption"];
  accept_or_refuse([&] {
    if (files.contains("map")) {
      static_cast<void>(diffusion::text::CharacterMap(files["map"], "map").apply(dt::decode_text(caption)));
      return;
    }
    const auto open = files.contains("clip") ? diffusion::open_clip_tokenizer : diffusion::open_t5_tokenizer;
    const auto tokenizer = open(lay_out(files));
    const std::vector<std::int64_t> ids = tokenizer->encode(caption, 8);
    require(ids.size() == 8 && tokenizer->count(caption) > 0, "a caption has the length that was asked for");
    require(std::ranges::min(ids) >= 0 && std::ranges::max(ids) < tokenizer->vocab_size(), "ids are in the vocabulary");
  });
}
