#include "examples/diffusion/tokenizers/byte_pairs.h"

#include <set>

namespace dt::diffusion::text {

void BytePairs::add(std::int64_t left, std::int64_t right, std::int64_t merged) {
  merges_[{left, right}] = {next_rank_++, merged};
}

std::vector<std::int64_t> BytePairs::merge(std::vector<std::int64_t> symbols) const {
  // A queue keeps this near linear: a caption in a script without spaces is one long word.
  std::map<std::size_t, std::int64_t> word;                 // It maps each start to its symbol.
  std::set<std::pair<std::size_t, std::size_t>> candidates; // Each is a rank and a start, and may be stale.
  for (std::size_t i = 0; i < symbols.size(); ++i) {
    word.emplace_hint(word.end(), i, symbols[i]);
  }
  const auto merge_at = [&](auto left) -> const Merge* {
    if (left == word.end() || std::next(left) == word.end()) {
      return nullptr;
    }
    const auto found = merges_.find({left->second, std::next(left)->second});
    return found == merges_.end() ? nullptr : &found->second;
  };
  const auto consider = [&](auto left) {
    if (const Merge* fitting = merge_at(left)) {
      candidates.emplace(fitting->rank, left->first);
    }
  };
  for (auto symbol = word.begin(); symbol != word.end(); ++symbol) {
    consider(symbol);
  }
  while (!candidates.empty()) {
    const auto [rank, start] = candidates.extract(candidates.begin()).value();
    const auto left = word.find(start);
    const Merge* fitting = merge_at(left);
    if (fitting == nullptr || fitting->rank != rank) {
      continue;
    }
    left->second = fitting->merged;
    word.erase(std::next(left));
    consider(left);
    if (left != word.begin()) {
      consider(std::prev(left));
    }
  }
  symbols.clear();
  for (const auto& [start, symbol] : word) {
    symbols.push_back(symbol);
  }
  return symbols;
}

} // namespace dt::diffusion::text
