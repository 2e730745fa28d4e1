#pragma once

#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <chrono>
#include <memory>
#include <string>
#include <vector>

namespace dt::comm::nccl {

struct Timeouts {
  /// For NCCL to start, and to connect the ranks at its first calls.
  std::chrono::milliseconds start = std::chrono::seconds(90);
  /// For the device to finish one collective of the self-test, which takes milliseconds when it works.
  std::chrono::milliseconds self_test = std::chrono::seconds(15);
  /// For any later collective, the work before it on its stream included.
  std::chrono::milliseconds collective = std::chrono::minutes(10);
  /// For NCCL to end, first in order and then by force.
  std::chrono::milliseconds end = std::chrono::seconds(10);
};

/// All that the NCCL back end needs to know about the kind of device. The rest of it never names CUDA.
class Platform {
 public:
  Platform() = default;
  virtual ~Platform() = default;
  Platform(const Platform&) = delete;
  Platform& operator=(const Platform&) = delete;

  [[nodiscard]] virtual c10::DeviceType device_type() const = 0;
  /// Equal for two ranks, on any machines, exactly when NCCL would refuse them for using the same GPU.
  [[nodiscard]] virtual std::string identity(c10::Device device) const = 0;
  /// What NCCL takes as a cudaStream_t.
  [[nodiscard]] virtual void* handle(c10::Stream stream) const = 0;
  /// Whether an event recorded after a collective has been reached. Never waits.
  [[nodiscard]] virtual bool reached(const c10::Event& event) const { return event.query(); }
  /// A program whose main() is probe_main() on this platform, with its first arguments. Empty if there is none.
  [[nodiscard]] virtual std::vector<std::string> probe_command() const = 0;
  [[nodiscard]] virtual Timeouts timeouts() const { return {}; }
};

[[nodiscard]] std::shared_ptr<const Platform> cuda_platform();

/// Makes later connect() calls use this platform in place of CUDA, and forgets what earlier ones found out. For tests.
void use_platform(std::shared_ptr<const Platform> platform);

} // namespace dt::comm::nccl
