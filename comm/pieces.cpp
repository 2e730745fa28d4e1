#include "comm/pieces.h"

#include <algorithm>
#include <cstring>

#include "comm/sum_terms.h"

namespace dt::comm {
namespace {

std::size_t begin_of(const Piece& piece) {
  return piece.offset * piece.values.element_size();
}

std::size_t end_of(const Piece& piece) {
  return begin_of(piece) + piece.values.nbytes();
}

/// Calls `visit(source, run)` for consecutive runs of `into`. The source of zeros is null.
template <class Visit>
void for_each_run(Pieces pieces, std::size_t begin, std::span<std::byte> into, const Visit& visit) {
  auto piece = std::ranges::upper_bound(pieces, begin, {}, end_of);
  while (!into.empty()) {
    const std::byte* source = nullptr;
    std::size_t bytes = into.size();
    if (piece != pieces.end() && begin_of(*piece) > begin) {
      bytes = std::min(bytes, begin_of(*piece) - begin);
    } else if (piece != pieces.end()) {
      source = static_cast<const std::byte*>(piece->values.const_data_ptr()) + (begin - begin_of(*piece));
      bytes = std::min(bytes, end_of(*piece++) - begin);
    }
    visit(source, into.first(bytes));
    into = into.subspan(bytes);
    begin += bytes;
  }
}

} // namespace

void copy_from(Pieces pieces, std::size_t begin, std::span<std::byte> into) {
  for_each_run(pieces, begin, into, [](const std::byte* source, std::span<std::byte> run) {
    if (source != nullptr) {
      std::memcpy(run.data(), source, run.size());
    } else {
      std::memset(run.data(), 0, run.size());
    }
  });
}

void sum_with(Pieces pieces, std::size_t begin, std::span<const void*> terms, int own, at::ScalarType dtype,
              float scale, std::span<std::byte> into) {
  for_each_run(pieces, begin, into, [&](const std::byte* source, std::span<std::byte> run) {
    terms[own] = source;
    sum_terms(run.data(), terms, dtype, static_cast<std::int64_t>(run.size() / at::elementSize(dtype)), scale);
    for (const void*& term : terms) {
      term = term != nullptr ? static_cast<const std::byte*>(term) + run.size() : nullptr;
    }
  });
}

} // namespace dt::comm
