#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

namespace dt::examples {

/// This is a new file of TensorBoard's events. Each is flushed as it is added; a failure throws.
class EventFile {
 public:
  /// TensorBoard forgets what the folder's earlier files say from `first_step` on.
  EventFile(const std::filesystem::path& folder, std::int64_t first_step);

  void add_scalars(std::int64_t step, const std::map<std::string, double>& scalars);
  void add_png(std::int64_t step, const std::string& tag, const std::string& png);
  /// TensorBoard shows it as Markdown.
  void add_text(std::int64_t step, const std::string& tag, const std::string& text);

 private:
  void add(std::int64_t step, const std::string& content);

  std::filesystem::path path_;
  std::ofstream file_;
};

} // namespace dt::examples
