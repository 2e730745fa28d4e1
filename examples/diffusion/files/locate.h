#pragma once

// From what a user names to a folder or file on this machine. All throw InputError.

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "examples/diffusion/files/source.h"

namespace dt::examples {

struct ModelName {
  /// This is a path, a Hub id, or a file in a Hub repository: "owner/name/file.safetensors", or its address.
  std::string text;
  /// This says where it was given, for messages.
  std::string flag;
  HubOptions hub;
  std::string variant;
  /// This says whether a download brings weights too.
  bool weights = true;
  /// This is as in HubRequest.
  std::string remedy;
};

/// Holds what to download of a pipeline.
struct WantedParts {
  std::set<std::string> parts;
  /// These are parts of which only the settings are needed.
  std::vector<std::string> configs;
  /// If the family is not known, `parts` lists those of every family.
  bool family_known = false;
};

/// Gives a pipeline's folder, or a single file.
[[nodiscard]] std::filesystem::path locate_pipeline(const ModelName& named, const WantedParts& wanted);

/// Gives the part's own folder, which may lie in a pipeline's, or a single file.
[[nodiscard]] std::filesystem::path locate_part(const ModelName& named, const std::string& part);

} // namespace dt::examples
