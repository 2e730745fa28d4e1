#pragma once

#include <optional>
#include <string>
#include <vector>

namespace dt {

/// The Pythons that dt may use, best first: DT_PYTHON alone, if it is set. Some may not exist.
[[nodiscard]] std::vector<std::string> interpreters();

/// The folder of a package, as `python` would import it. Empty if it lacks the package, or does not start.
[[nodiscard]] std::optional<std::string> find_package(const std::string& python, const std::string& package);

} // namespace dt
