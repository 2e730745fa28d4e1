#pragma once

#include <filesystem>
#include <string>
#include <utility>

namespace dt::diffusion {

/// This says where a part's settings are: in a JSON file of its folder or, for a single-file checkpoint, in memory.
struct ConfigSource {
  ConfigSource() = default;
  ConfigSource(std::filesystem::path where) : folder(std::move(where)) {}
  ConfigSource(std::filesystem::path origin, std::string json) : folder(std::move(origin)), text(std::move(json)) {}

  /// With a text, this only says in messages where it came from.
  std::filesystem::path folder;
  /// Unless empty, a JSON object that stands for the file.
  std::string text;
};

} // namespace dt::diffusion
