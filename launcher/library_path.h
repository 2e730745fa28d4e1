#pragma once

#include <cstdlib>
#include <string>

#include "base/environment.h"

namespace dt::launcher {

/// Holds the user's own LD_LIBRARY_PATH, while that has LibTorch's folders in front.
inline constexpr const char* kUsersLibraryPath = "DT_LAUNCH_LIBRARY_PATH";

/// `folders` is a list with colons.
inline void extend_library_path(const std::string& folders) {
  const std::string users = environment_variable("LD_LIBRARY_PATH");
  ::setenv(kUsersLibraryPath, users.c_str(), 1);
  ::setenv("LD_LIBRARY_PATH", (users.empty() ? folders : folders + ':' + users).c_str(), 1);
}

/// The user's program has a LibTorch of its own, which the launcher's must not hide.
inline void restore_library_path() {
  const char* users = std::getenv(kUsersLibraryPath);
  if (users != nullptr && *users != '\0') {
    ::setenv("LD_LIBRARY_PATH", users, 1);
  } else if (users != nullptr) {
    ::unsetenv("LD_LIBRARY_PATH");
  }
  ::unsetenv(kUsersLibraryPath);
}

} // namespace dt::launcher
