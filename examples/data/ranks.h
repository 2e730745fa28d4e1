#pragma once

#include <cstddef>
#include <exception>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace dt {
class Engine;
} // namespace dt

namespace dt::examples {

/// This is one part in `count` of some work.
struct WorkShard {
  std::size_t index = 0;
  std::size_t count = 1;

  [[nodiscard]] bool takes(std::size_t item) const { return item % count == index; }
};

/// Collective. Divides work that every machine must do for itself. It is divided alike on all, so where one has more
/// ranks than another, those get nothing.
[[nodiscard]] WorkShard share_of_machine(Engine& engine);

/// Collective. Says whether it holds on any rank.
[[nodiscard]] bool anywhere(Engine& engine, bool holds);

/// Collective. Says whether all ranks pass the same text.
[[nodiscard]] bool same_everywhere(Engine& engine, std::string_view text);

/// All ranks throw this at the same point, because some have failed in work of their own. They are still in step, and
/// the training state is sound, so they can save it before the job ends.
struct SharedFailure : std::exception {
  explicit SharedFailure(const std::exception_ptr& own) { cause = own; }

  /// This is null on a rank that has not failed itself.
  std::exception_ptr cause;
};

/// Runs `work`, and gives what it throws, or null.
[[nodiscard]] std::exception_ptr failure_of(const std::function<void()>& work);

/// Collective. Throws SharedFailure if any rank passes a failure.
void fail_together(Engine& engine, const std::exception_ptr& failure);

/// Collective. Gives every rank's bytes, by rank.
[[nodiscard]] std::vector<std::string> gather_bytes(Engine& engine, std::string own);

/// Collective. Gives the lines of all ranks, each once, by rank and in order.
[[nodiscard]] std::vector<std::string> merge_lines(Engine& engine, const std::vector<std::string>& lines);

} // namespace dt::examples
