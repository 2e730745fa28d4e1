// An input is a tokenizer's folder with a file "caption". It reaches tokenizer.json, merges.txt, the settings, the
// calls into SentencePiece, and the splitting of text.

#include <algorithm>

#include "examples/diffusion/tokenizers/tokenizer.h"
#include "tests/fuzz/harness.h"

void dt::fuzz::try_input(std::string_view input) {
  Files files = files_in(input);
  const std::string caption = files["caption"];
  accept_or_refuse([&] {
    const std::filesystem::path folder = lay_out(files);
    const auto tokenizer =
        files.contains("clip") ? diffusion::open_clip_tokenizer(folder) : diffusion::open_t5_tokenizer(folder);
    const std::vector<std::int64_t> ids = tokenizer->encode(caption, 8);
    require(ids.size() == 8 && tokenizer->count(caption) > 0, "a caption has the length that was asked for");
    require(std::ranges::min(ids) >= 0 && std::ranges::max(ids) < tokenizer->vocab_size(), "ids are in the vocabulary");
  });
}
