#pragma once

#include <string>
#include <vector>

namespace dt::examples {

/// What is wrong with single files and rows, a sentence each that names the file, the cause and the remedy. They are
/// gathered so that a user learns of all in one report, which check_records makes.
using Problems = std::vector<std::string>;

} // namespace dt::examples
