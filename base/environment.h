#pragma once

#include <cstdlib>
#include <filesystem>
#include <initializer_list>
#include <optional>
#include <string>

namespace dt {

/// Returns an empty string for a variable that is not set.
[[nodiscard]] inline std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

/// A variable that is empty counts as not set.
[[nodiscard]] inline bool is_set(const char* name) {
  return !environment_variable(name).empty();
}

/// Returns the number that the first of these variables to hold one starts with.
[[nodiscard]] inline std::optional<int> environment_number(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const std::string text = environment_variable(name);
    char* end = nullptr;
    if (const auto number = std::strtol(text.c_str(), &end, 10); end != text.c_str()) {
      return static_cast<int>(number);
    }
  }
  return std::nullopt;
}

/// Expands a leading `~/`, which a shell leaves alone in `--flag=~/x` and in quotes.
[[nodiscard]] inline std::filesystem::path expand_home(const std::string& path) {
  const char* home = std::getenv("HOME");
  return path.starts_with("~/") && home != nullptr ? home + path.substr(1) : path;
}

} // namespace dt
