#pragma once

#include <cstdlib>
#include <filesystem>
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

/// A wheel from scripts/wheel has its own libvips and libheif, which would look for plug-ins where the system has them.
/// This is for built-in programs alone, since a script may load another libvips.
inline void use_own_plugins() {
  const auto plugins = std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../../lib/dt_plugins";
  if (std::error_code ignored; std::filesystem::exists(plugins, ignored)) {
    ::setenv("VIPSHOME", plugins.c_str(), 1);
    ::setenv("LIBHEIF_PLUGIN_PATH", (plugins / "heif").c_str(), 1);
  }
}

} // namespace dt::launcher
