#pragma once

#include <string_view>

namespace dt {

/// Whether a file that starts so is the few lines that a clone without Git LFS holds in place of a large file.
[[nodiscard]] constexpr bool is_git_lfs_pointer(std::string_view start) {
  return start.starts_with("version https://git-lfs");
}

} // namespace dt
