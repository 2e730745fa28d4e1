#pragma once

#include <map>
#include <string_view>

namespace dt::examples::demo {

/// Gives the contents of the folder `base`, by path. They are linked in, so the program finds them wherever it is
/// moved.
[[nodiscard]] std::map<std::string_view, std::string_view> base_files();

} // namespace dt::examples::demo
