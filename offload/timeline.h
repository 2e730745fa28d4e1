#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "offload/device.h"

namespace dt::offload {

/// The rows of a timeline.
enum class Lane : std::uint8_t {
  Compute,
  Upload,
  Download,
  Collective,
  HostWorker,
  HostWait,
  DiskRead,
  DiskWrite,
  Conversion
};

/// Records when work ran, on the device by timed events and on the host by its clock. Thread-safe, and free while it
/// is not recording.
class Timeline {
 public:
  /// Ends with its last owner. Null while nothing is recorded.
  using Span = std::shared_ptr<void>;

  explicit Timeline(const Device& device) : device_(device) {}

  /// Waits for the device, and takes this moment as time zero.
  void start();
  /// What is enqueued on `stream` during the span's life; without a stream, what this thread does.
  [[nodiscard]] Span span(Lane lane, const std::string& name, std::optional<c10::Stream> stream = std::nullopt);
  /// Waits for the device, and returns the spans that have ended as events of Chrome's trace format, joined by commas.
  [[nodiscard]] std::string stop(int rank);

 private:
  struct Mark {
    double host_time = 0;
    std::shared_ptr<c10::Event> event;
  };
  struct Record {
    Lane lane;
    std::string name;
    Mark begin;
    Mark end;
  };

  [[nodiscard]] Mark mark(const std::optional<c10::Stream>& stream) const;
  [[nodiscard]] double microseconds(const Mark& mark) const;

  const Device& device_;
  std::atomic<bool> recording_ = false;
  Mark origin_;
  std::mutex mutex_;
  std::vector<Record> records_;
};

} // namespace dt::offload
