#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace dt {
class Engine;
} // namespace dt

namespace dt::examples {

/// One part in `count` of some work.
struct Share {
  std::size_t index = 0;
  std::size_t count = 1;

  [[nodiscard]] bool takes(std::size_t item) const { return item % count == index; }
};

/// Collective. Divides work that every machine must do for itself. It is divided alike on all, so where one has more
/// ranks than another, those get nothing.
[[nodiscard]] Share share_of_machine(Engine& engine);

/// Collective. The lines of all ranks, each once, by rank and in order.
[[nodiscard]] std::vector<std::string> merge_lines(Engine& engine, const std::vector<std::string>& lines);

} // namespace dt::examples
