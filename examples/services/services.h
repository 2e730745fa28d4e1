#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "examples/services/tensorboard.h"
#include "examples/services/upload.h"

namespace dt::examples {

/// Runs the trackers and the upload, on rank 0. No call throws, and only finish() waits for anything: a service that
/// fails is dropped, with one line to `say`, which is called from within these calls alone.
class Services {
 public:
  /// `steps_done` is 0, or the step of the checkpoint that was resumed: then the trackers continue their runs. The
  /// output folder exists.
  Services(ServiceOptions options, const std::filesystem::path& output_dir, std::int64_t steps_done, Say say);
  /// Without finish(), the trackers get a few seconds to flush, and nothing is uploaded.
  ~Services();
  Services(const Services&) = delete;
  Services& operator=(const Services&) = delete;

  /// The scalars look like {{"loss", 0.1}, {"lr", 1e-4}}.
  void log(std::int64_t step, const std::map<std::string, double>& scalars);
  /// `folder` holds the validation images after `step`, as P-I.png.
  void log_images(std::int64_t step, const std::filesystem::path& folder);

  /// Closes the trackers, and uploads the last images with `result`, which names files within the output folder. It
  /// may take long, so no rank should be waiting for this one. Returns false if an upload was asked for and failed.
  [[nodiscard]] bool finish(const std::vector<std::string>& result);
  /// Says that an upload which was asked for is left out, and how to do it later.
  void skip_upload(const std::vector<std::string>& result);

 private:
  template <typename Service, typename Body>
  void guard(const char* name, std::optional<Service>& service, const Body& body);
  void start_events(const std::filesystem::path& folder, std::int64_t steps_done);
  void start_wandb(const std::filesystem::path& logs, bool resumed);
  void tell_wandb(const nlohmann::json& entry);
  void show(const nlohmann::json& reply);
  void close_wandb(std::chrono::duration<double> limit);

  ServiceOptions options_;
  Say say_;
  std::optional<EventFile> events_;
  std::optional<Helper> wandb_;
  /// This is set until wandb has first answered.
  std::optional<std::chrono::steady_clock::time_point> silent_since_;
  std::optional<Upload> upload_;
  std::vector<ValidationImage> images_;
};

} // namespace dt::examples
