#pragma once

#include <optional>
#include <string>
#include <vector>

namespace dt {

/// Lists the Pythons that dt may use, best first, or DT_PYTHON alone if it is set. Some may not exist.
[[nodiscard]] std::vector<std::string> interpreters();

/// Returns the folder from which `python` would import a package, or nothing if it lacks that or does not start.
[[nodiscard]] std::optional<std::string> find_package(const std::string& python, const std::string& package);

} // namespace dt
