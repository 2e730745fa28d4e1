#include "runtime/paging/forecast.h"

#include <algorithm>

namespace dt::runtime {
namespace {

constexpr std::size_t kLongestHistory = std::size_t{1} << 18;
// These two bound the cost of a surprise.
constexpr std::size_t kMostCandidates = 1024;
constexpr std::size_t kLongestMatch = 256;

} // namespace

void Forecast::record(int event) {
  if (history_.size() == kLongestHistory) {
    forget_oldest();
  }
  echo_ = echo_ && history_[*echo_ + 1] == event ? std::optional(*echo_ + 1) : most_similar_past(event);
  places_[event].push_back(history_.size());
  history_.push_back(event);
}

std::optional<std::size_t> Forecast::most_similar_past(int event) const {
  const auto found = places_.find(event);
  if (found == places_.end()) {
    return std::nullopt;
  }
  const std::vector<std::size_t>& places = found->second;
  std::size_t best = places.back();
  std::size_t best_length = 0;
  for (std::size_t age = 0; age < std::min(places.size(), kMostCandidates) && best_length < kLongestMatch; ++age) {
    const std::size_t place = places[places.size() - 1 - age];
    std::size_t length = 0;
    while (length < std::min(place, kLongestMatch) &&
           history_[place - 1 - length] == history_[history_.size() - 1 - length]) {
      ++length;
    }
    if (length > best_length) {
      best = place;
      best_length = length;
    }
  }
  return best;
}

void Forecast::forget_oldest() {
  constexpr std::size_t kDropped = kLongestHistory / 2;
  history_.erase(history_.begin(), history_.begin() + kDropped);
  echo_ = echo_ && *echo_ >= kDropped ? std::optional(*echo_ - kDropped) : std::nullopt;
  places_.clear();
  for (std::size_t place = 0; place < history_.size(); ++place) {
    places_[history_[place]].push_back(place);
  }
}

std::span<const int> Forecast::future() const {
  return echo_ ? std::span(history_).subspan(*echo_ + 1) : std::span<const int>();
}

std::optional<std::int64_t> Forecast::distance(int event, std::size_t from) const {
  const auto found = places_.find(event);
  if (!echo_ || found == places_.end()) {
    return std::nullopt;
  }
  const auto next = std::ranges::upper_bound(found->second, *echo_ + from);
  if (next == found->second.end()) {
    return std::nullopt;
  }
  return static_cast<std::int64_t>(*next - *echo_ - 1);
}

} // namespace dt::runtime
