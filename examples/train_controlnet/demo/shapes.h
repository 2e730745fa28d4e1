#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace dt::examples::demo {

constexpr int kSide = 32;

/// This says where the demo's images lie under a folder, whether or not they have been written.
struct Shapes {
  explicit Shapes(const std::filesystem::path& root);

  /// Draws pairs of an outline and its filled shape, the file that lists them, and the outlines to validate on.
  void write() const;

  std::filesystem::path folder;
  std::filesystem::path jsonl;
  /// None of these is among the training pairs.
  std::vector<std::string> validation_outlines;
  std::vector<std::string> validation_prompts;
};

} // namespace dt::examples::demo
