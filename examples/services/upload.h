#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "examples/services/helper.h"
#include "examples/services/options.h"

namespace dt::examples {

/// Shows the user a line.
using Say = std::function<void(const std::string&)>;

struct ValidationImage {
  std::filesystem::path file;
  std::string prompt;
};

/// Gives Markdown that shows `text` as it is, on one line.
[[nodiscard]] std::string as_markdown(const std::string& text);

/// Says whether the file is a model card as dt wrote it, and not a README of the user's.
[[nodiscard]] bool is_written_card(const std::filesystem::path& file);

/// Does the work of --push_to_hub. A failure is said, with the command that does it later, and not thrown.
class Upload {
 public:
  /// Starts to make the repository, so that a missing token is known long before the end.
  Upload(const ServiceOptions& options, std::filesystem::path folder, Say say);

  /// Says what has come of that, if anything has. Never waits.
  void poll();
  /// Writes the model card, and uploads it with the images and `result`, which names files within the folder. Returns
  /// whether that worked.
  [[nodiscard]] bool finish(std::vector<std::string> result, const std::vector<ValidationImage>& images);

 private:
  void warn(const std::string& cause);

  ModelCard card_;
  std::string id_;
  bool public_;
  std::string token_;
  std::filesystem::path folder_;
  Say say_;
  std::unique_ptr<Helper> creating_;
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
};

} // namespace dt::examples
