#pragma once

#include <string>

namespace dt {

/// An activation that does not fit is reported by LibTorch, which knows nothing of dt's memory or flags. An engine that
/// an exception destroys therefore leaves that explanation on its thread, for dt::run to add.
[[nodiscard]] inline std::string& memory_note() {
  thread_local std::string note;
  return note;
}

} // namespace dt
