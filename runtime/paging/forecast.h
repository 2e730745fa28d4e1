#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

namespace dt::runtime {

/// Predicts the next events from the recorded ones, by assuming that what followed the most similar past will follow
/// again. It needs no notion of a step, so it learns an encoding or sampling loop as it learns training.
class Forecast {
 public:
  void record(int event);

  /// One period of what is expected next, ending with the latest event. Empty if that has never happened before.
  [[nodiscard]] std::span<const int> future() const;
  /// The event's first place in future(), of those from `from` on.
  [[nodiscard]] std::optional<std::int64_t> distance(int event, std::size_t from = 0) const;

 private:
  [[nodiscard]] std::optional<std::size_t> most_similar_past(int event) const;
  void forget_oldest();

  std::vector<int> history_;
  std::unordered_map<int, std::vector<std::size_t>> places_;
  /// The earlier place in the history that the latest event repeats.
  std::optional<std::size_t> echo_;
};

} // namespace dt::runtime
