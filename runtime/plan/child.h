#pragma once

#include <sys/types.h>

#include <functional>
#include <string>

namespace dt::runtime {

/// A process that answers with one text.
class Child {
 public:
  /// A copy of this process, which must have no other thread, that calls `work`.
  [[nodiscard]] static Child copy(const std::function<std::string()>& work);
  /// This program again, from the top and outside MPI, with one more variable. It answers by reply().
  [[nodiscard]] static Child restart(const std::string& variable, const std::string& value);
  /// Ends a process that restart() began.
  [[noreturn]] static void reply(const std::string& text);

  Child(Child&& other) noexcept;
  Child& operator=(Child&&) = delete;
  /// Ends the process if nobody has waited for it.
  ~Child();

  /// Waits for the end. Throws std::runtime_error, with the process's last words, unless it answered.
  [[nodiscard]] std::string answer();

 private:
  Child();

  pid_t process_ = -1;
  /// Files in memory, so that the process never waits for a reader.
  int answer_ = -1;
  int errors_ = -1;
};

} // namespace dt::runtime
