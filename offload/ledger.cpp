#include "offload/ledger.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>
#include <vector>

namespace dt::offload {

const char* name_of(Purpose purpose) {
  constexpr std::array kNames{"activations",         "cached weights",   "disk buffers",      "fragmentation",
                              "frozen weights",      "gradients",        "optimizer state",   "paged weights",
                              "trained weights",     "transfer buffers", "waiting gradients", "weights being loaded",
                              "weights being saved", "written weights"};
  return kNames.at(static_cast<std::size_t>(purpose));
}

std::map<std::string, std::int64_t> by_name(const Holdings& holdings) {
  std::map<std::string, std::int64_t> named;
  for (const auto& [purpose, bytes] : holdings) {
    named[name_of(purpose)] = bytes;
  }
  return named;
}

std::int64_t total(const Holdings& holdings, std::initializer_list<Purpose> purposes) {
  std::int64_t sum = 0;
  for (const auto& [purpose, bytes] : holdings) {
    sum += purposes.size() == 0 || std::ranges::count(purposes, purpose) > 0 ? bytes : 0;
  }
  return sum;
}

Ledger::Entry Ledger::add(Tier tier, Purpose purpose, std::int64_t bytes) {
  const auto change = [book = book_, tier, purpose](std::int64_t by) {
    const std::scoped_lock lock(book->mutex);
    auto& [now, most] = book->tiers.at(static_cast<std::size_t>(tier));
    now.total += by;
    now.holdings[purpose] += by;
    if (now.holdings[purpose] == 0) {
      now.holdings.erase(purpose);
    }
    if (now.total > most.total) {
      most = now;
    }
  };
  change(bytes);
  return {nullptr, [change, bytes](void*) { change(-bytes); }};
}

Holdings Ledger::holdings(Tier tier) const {
  const std::scoped_lock lock(book_->mutex);
  return book_->tiers.at(static_cast<std::size_t>(tier)).now.holdings;
}

std::int64_t Ledger::total(Tier tier) const {
  const std::scoped_lock lock(book_->mutex);
  return book_->tiers.at(static_cast<std::size_t>(tier)).now.total;
}

Ledger::Peak Ledger::take_peak(Tier tier) {
  const std::scoped_lock lock(book_->mutex);
  Page& page = book_->tiers.at(static_cast<std::size_t>(tier));
  return std::exchange(page.most, page.now);
}

void Ledger::count(Traffic traffic) {
  const std::scoped_lock lock(book_->mutex);
  book_->traffic.read += traffic.read;
  book_->traffic.written += traffic.written;
}

Ledger::Traffic Ledger::traffic() const {
  const std::scoped_lock lock(book_->mutex);
  return book_->traffic;
}

std::string Ledger::describe(Tier tier) const {
  const auto held = holdings(tier);
  std::vector<std::pair<Purpose, std::int64_t>> rows(held.begin(), held.end());
  std::ranges::stable_sort(rows, std::greater{}, [](const auto& row) { return row.second; });
  std::string text;
  for (const auto& [purpose, bytes] : rows) {
    text += fmt::format("{}{} {}", text.empty() ? "" : ", ", name_of(purpose), format_bytes(bytes));
  }
  return text.empty() ? "nothing" : text;
}

} // namespace dt::offload
