#pragma once

#include <cstdlib>
#include <filesystem>
#include <string>
#include <string_view>

// Text as a shell treats it. This header needs no library.
namespace dt {

/// Empty if it is not set.
[[nodiscard]] inline std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

/// Expands a leading `~/`, which a shell leaves alone in `--flag=~/x` and in quotes.
[[nodiscard]] inline std::filesystem::path expand_home(const std::string& path) {
  const char* home = std::getenv("HOME");
  return path.starts_with("~/") && home != nullptr ? home + path.substr(1) : path;
}

/// As one word of a command that the user may paste.
[[nodiscard]] inline std::string shell_quoted(std::string_view text) {
  std::string word = "'";
  for (const char letter : text) {
    word += letter == '\'' ? R"('\'')" : std::string(1, letter);
  }
  return word + "'";
}

} // namespace dt
