#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <vector>

namespace dt::examples {

/// Holds what is wrong with single files and rows, a sentence each that names the file, the cause and the remedy. They
/// are gathered so that a user learns of all in one report, which check_records makes.
using Problems = std::vector<std::string>;

constexpr const char* kReportName = "bad_inputs.txt";

/// Gives a heading and a line for each, or a single problem alone. A long report is cut short, and put in full into
/// kReportName in `folder`, by the rank that `writes`.
[[nodiscard]] std::string report_of(const Problems& problems, const std::filesystem::path& folder, bool writes);

/// Gives a line for each item. If there are more than `most`, the rest are only in `file`, unless that cannot be
/// written.
[[nodiscard]] std::string indented_list(const std::vector<std::string>& items, std::size_t most,
                                        const std::filesystem::path& file, bool writes);

} // namespace dt::examples
