#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <chrono>
#include <memory>
#include <string>
#include <vector>

namespace dt::comm::nccl {

struct Timeouts {
  /// NCCL has this long to start, and to connect the ranks at its first calls.
  std::chrono::milliseconds start = std::chrono::seconds(90);
  /// The device has this long to finish one collective of the self-test, which takes milliseconds when it works.
  std::chrono::milliseconds self_test = std::chrono::seconds(15);
  /// Any later collective may take this long, the work before it on its stream included.
  std::chrono::milliseconds collective = std::chrono::minutes(10);
  /// NCCL has this long to end, first in order and then by force.
  std::chrono::milliseconds end = std::chrono::seconds(10);
};

/// A Platform is all that the NCCL back end needs to know about the kind of device. The rest of it never names CUDA.
class Platform {
 public:
  Platform() = default;
  virtual ~Platform() = default;
  Platform(const Platform&) = delete;
  Platform& operator=(const Platform&) = delete;

  [[nodiscard]] virtual c10::DeviceType device_type() const = 0;
  /// This is equal for two ranks, on any machines, exactly when NCCL would refuse them for using the same GPU.
  [[nodiscard]] virtual std::string identity(c10::Device device) const = 0;
  /// Returns what NCCL takes as a cudaStream_t.
  [[nodiscard]] virtual void* handle(c10::Stream stream) const = 0;
  /// Tells, without waiting, whether an event recorded after a collective has been reached.
  [[nodiscard]] virtual bool reached(const c10::Event& event) const { return event.query(); }
  /// Returns a program whose main() is probe_main() on this platform, with its first arguments, if there is one.
  [[nodiscard]] virtual std::vector<std::string> probe_command() const = 0;
  [[nodiscard]] virtual Timeouts timeouts() const { return {}; }
};

[[nodiscard]] std::shared_ptr<const Platform> cuda_platform();

/// Makes later connect() calls use this platform in place of CUDA, and forgets what earlier ones found out. Tests call
/// it.
void use_platform(std::shared_ptr<const Platform> platform);

} // namespace dt::comm::nccl
