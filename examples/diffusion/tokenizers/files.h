#pragma once

#include <nlohmann/json_fwd.hpp>

#include <filesystem>
#include <functional>
#include <string>

namespace dt::diffusion::text {

/// Throws the InputError for a damaged file. `problem` continues a sentence that starts with the file's name.
[[noreturn]] void reject(const std::filesystem::path& path, const std::string& problem);

/// Unlike dt::read_file, this refuses a Git LFS pointer.
[[nodiscard]] std::string read_file(const std::filesystem::path& path);

/// Gives a file's JSON to `read`. A missing key or a wrong type that it meets becomes an InputError about the file.
void read_json(const std::filesystem::path& path, const std::function<void(const nlohmann::json&)>& read);

} // namespace dt::diffusion::text
