#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/process.h"

namespace dt::runtime {

/// A process that answers with one text. It is ended with this object.
class Child {
 public:
  /// Forks this process, which must have no other thread. The copy answers with the result of `work`.
  [[nodiscard]] static Child copy(const std::function<std::string()>& work);
  /// Starts this program again, from the top and outside MPI, with one more variable. It answers by reply().
  [[nodiscard]] static Child restart(const std::string& variable, const std::string& value);
  /// Ends a process that restart() began.
  [[noreturn]] static void reply(const std::string& text);

  /// Waits for the end. Throws std::runtime_error, with the process's last words, unless it answered.
  [[nodiscard]] std::string answer();

 private:
  Child() = default;

  Descriptor answer_ = memory_file();
  Descriptor errors_ = memory_file();
  std::optional<Process> process_;
};

} // namespace dt::runtime
