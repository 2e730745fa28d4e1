#pragma once

#include <nlohmann/json_fwd.hpp>

#include <filesystem>
#include <optional>

#include "examples/diffusion/files/source.h"

namespace dt::examples {

inline constexpr const char* kModelFlag = "--pretrained_model_name_or_path";

/// Reads model_index.json, or gives an empty object if there is none.
[[nodiscard]] nlohmann::json index_of(const std::filesystem::path& folder);

/// Training needs nothing of the index, so a folder without one is judged by its parts. Throws InputError.
[[nodiscard]] const FamilySpec& family_of_folder(const std::filesystem::path& folder);

[[nodiscard]] std::optional<SafetyChecker> open_safety_checker(const std::filesystem::path& pipeline);

} // namespace dt::examples
