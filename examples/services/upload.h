#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <set>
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
  /// whether that worked. With a `hindrance` it uploads nothing, and gives that as the cause.
  [[nodiscard]] bool finish(std::vector<std::string> result, const std::vector<ValidationImage>& images,
                            const std::string& hindrance);

 private:
  /// This is what the Hub has last said of the repository. It is refused if it is public and should not be, or the
  /// reverse.
  enum class Repository : std::uint8_t { Unknown, Refused, Ready, ReadyWithOwnReadme };

  void warn(const std::string& cause);
  /// Takes in the client's description of the repository. Throws ServiceError for a refusal.
  void learn(const nlohmann::json& reply);
  [[nodiscard]] std::string advice(const std::vector<std::string>& files, const std::set<std::string>& replaces) const;

  ModelCard card_;
  std::string id_;
  bool public_;
  Repository repository_ = Repository::Unknown;
  std::string token_;
  std::filesystem::path folder_;
  Say say_;
  std::unique_ptr<Helper> creating_;
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
};

} // namespace dt::examples
