#include "offload/ledger.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>
#include <vector>

namespace dt::offload {

Ledger::Entry Ledger::add(Tier tier, const std::string& name, std::int64_t bytes) {
  const auto change = [book = book_, tier, name](std::int64_t by) {
    const std::scoped_lock lock(book->mutex);
    auto& [now, most] = book->tiers.at(static_cast<std::size_t>(tier));
    now.total += by;
    now.holdings[name] += by;
    if (now.holdings[name] == 0) {
      now.holdings.erase(name);
    }
    if (now.total > most.total) {
      most = now;
    }
  };
  change(bytes);
  return {nullptr, [change, bytes](void*) { change(-bytes); }};
}

std::map<std::string, std::int64_t> Ledger::holdings(Tier tier) const {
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
  std::vector<std::pair<std::string, std::int64_t>> rows(held.begin(), held.end());
  std::ranges::stable_sort(rows, std::greater{}, [](const auto& row) { return row.second; });
  std::string text;
  for (const auto& [name, bytes] : rows) {
    text += fmt::format("{}{} {}", text.empty() ? "" : ", ", name, format_bytes(bytes));
  }
  return text.empty() ? "nothing" : text;
}

} // namespace dt::offload
