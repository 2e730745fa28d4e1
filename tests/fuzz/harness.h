#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace dt::fuzz {

/// Each target defines it. Any exception that leaves it is a finding.
void try_input(std::string_view input);

/// By name.
using Files = std::map<std::string, std::string>;

/// An input may hold several files. Each is its name on a line and then its bytes, and "\n\f" parts them.
[[nodiscard]] Files files_in(std::string_view input);

/// Makes the files, but for those with odd names, all that the process's scratch folder holds, and gives that folder.
std::filesystem::path lay_out(const Files& files);

/// Runs `parse`, for which an InputError is a right answer.
void accept_or_refuse(const std::function<void()>& parse);

/// Throws std::logic_error.
void require(bool condition, const char* claim);

} // namespace dt::fuzz
