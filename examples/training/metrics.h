#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>

namespace dt::examples {

struct StepMetrics {
  std::int64_t step = 0;
  double loss = 0;
  double lr = 0;
  double grad_norm = 0;
  double seconds = 0;
  std::optional<std::int64_t> peak_device_bytes;
};

/// A JSON Lines file that is continued, and is up to date after every step.
class MetricsFile {
 public:
  explicit MetricsFile(std::filesystem::path path);

  /// A value that is not finite becomes null.
  void append(const StepMetrics& metrics);

 private:
  std::filesystem::path path_;
  std::ofstream file_;
};

} // namespace dt::examples
