#pragma once

// From what a user names to a folder or file on this machine. All throw InputError.

#include <filesystem>
#include <string>
#include <vector>

#include "examples/diffusion/files/source.h"

namespace dt::examples {

struct Named {
  /// A path, a Hub id, or a file in a Hub repository: "owner/name/file.safetensors", or its address.
  std::string text;
  /// Where it was given, for messages.
  std::string flag;
  HubOptions hub;
  std::string variant;
  /// Whether a download brings weights too.
  bool weights = true;
};

/// What to download of a pipeline.
struct Wanted {
  std::vector<std::string> parts;
  /// Parts of which only the settings are needed.
  std::vector<std::string> configs;
  /// If not, `parts` lists those of every family.
  bool family_known = false;
};

/// A pipeline's folder, or a single file.
[[nodiscard]] std::filesystem::path locate_pipeline(const Named& named, const Wanted& wanted);

/// The part's own folder, which may lie in a pipeline's, or a single file.
[[nodiscard]] std::filesystem::path locate_part(const Named& named, const std::string& part);

} // namespace dt::examples
