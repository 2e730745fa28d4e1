#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "offload/backend.h"

namespace dt::offload {

/// A point in a stream. It is recorded when it is made, so a wait on it cannot be lost. Copies share the event.
/// A default one has already passed, as has any on the CPU, where work is done when its call returns.
class Fence {
 public:
  Fence() = default;
  explicit Fence(const c10::Stream& stream);

  /// Later work on `stream` waits for this point; the host does not.
  void hold(const c10::Stream& stream) const;
  /// The calling thread waits for this point.
  void await() const;

  bool operator==(const Fence&) const = default;

 private:
  std::shared_ptr<c10::Event> event_;
};

using Fences = std::vector<Fence>;

/// One rank's device, and the streams on which transfers run beside the model's arithmetic.
class Device {
 public:
  explicit Device(Backend backend);
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  [[nodiscard]] const Backend& backend() const { return backend_; }
  [[nodiscard]] const HostClock& clock() const { return backend_.clock; }
  [[nodiscard]] c10::Device id() const { return backend_.device; }

  /// Makes it the calling thread's device.
  void make_current() const;
  /// The calling thread's stream, on which the model computes.
  [[nodiscard]] c10::Stream current() const;
  [[nodiscard]] const c10::Stream& upload() const { return upload_; }
  [[nodiscard]] const c10::Stream& download() const { return download_; }
  [[nodiscard]] const c10::Stream& collective() const { return collective_; }
  /// This stream runs the kernels that decode or round weights. On a stream of transfers they would hold the next one
  /// up.
  [[nodiscard]] const c10::Stream& conversion() const { return conversion_; }

  /// Waits for all streams.
  void synchronize() const;
  /// Returns the blocks that LibTorch's allocator keeps unused.
  void empty_cache() const;
  /// The most that LibTorch's allocator has reserved since the last call. Nothing on the CPU.
  [[nodiscard]] std::optional<std::int64_t> take_peak() const;

 private:
  Backend backend_;
  c10::Stream upload_;
  c10::Stream download_;
  c10::Stream collective_;
  c10::Stream conversion_;
};

} // namespace dt::offload
