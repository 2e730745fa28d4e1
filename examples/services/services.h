#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "examples/services/options.h"

namespace dt::examples {

/// A run's trackers and its upload, on rank 0. No call throws, and only finish() waits for anything: a service that
/// fails is dropped, with one line to `say`, which is called from within these calls alone.
class Services {
 public:
  using Say = std::function<void(const std::string&)>;

  /// `steps_done` is 0, or the step of the checkpoint that was resumed: then the trackers continue their runs. The
  /// output folder exists. In a rehearsal nothing is done.
  Services(const ServiceOptions& options, const std::filesystem::path& output_dir, std::int64_t steps_done, Say say);
  /// Without finish(), the trackers get a few seconds to flush, and nothing is uploaded.
  ~Services();
  Services(const Services&) = delete;
  Services& operator=(const Services&) = delete;

  /// Such as {{"loss", 0.1}, {"lr", 1e-4}}.
  void log(std::int64_t step, const std::map<std::string, double>& scalars);
  /// `folder` holds the validation images after `step`, as P-I.png.
  void log_pictures(std::int64_t step, const std::filesystem::path& folder);

  /// Closes the trackers, and uploads the last images with `result`, which names files within the output folder. It
  /// may take long, so no rank should be waiting for this one. Returns false if an upload was asked for and failed.
  [[nodiscard]] bool finish(const std::vector<std::string>& result);

 private:
  class State;
  std::unique_ptr<State> state_;
};

} // namespace dt::examples
