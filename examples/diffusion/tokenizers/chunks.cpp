#include <algorithm>
#include <span>

#include "examples/diffusion/tokenizers/tokenizer.h"

namespace dt::diffusion {

std::vector<std::int64_t> encode_in_chunks(const Tokenizer& tokenizer, std::string_view text, std::int64_t length,
                                           std::int64_t chunks) {
  if (chunks == 1) {
    return tokenizer.encode(text, length);
  }
  const std::int64_t room = length - 2;
  const std::vector<std::int64_t> whole = tokenizer.encode(text, std::min(tokenizer.count(text), (chunks * room) + 2));
  // An empty text gives the start token, the end token and the padding that each chunk needs.
  const std::vector<std::int64_t> blank = tokenizer.encode("", length);
  std::vector<std::int64_t> ids;
  for (auto left = std::span(whole).subspan(1, whole.size() - 2); std::ssize(ids) < chunks * length;) {
    const std::int64_t taken = std::min<std::int64_t>(room, std::ssize(left));
    ids.push_back(blank.front());
    ids.insert(ids.end(), left.begin(), left.begin() + taken);
    ids.insert(ids.end(), blank.begin() + 1, blank.end() - taken);
    left = left.subspan(taken);
  }
  return ids;
}

} // namespace dt::diffusion
