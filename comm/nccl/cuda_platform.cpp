#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>

#include "base/environment.h"
#include "comm/nccl/locations.h"
#include "comm/nccl/platform.h"

namespace dt::comm::nccl {
namespace {

class CudaPlatform final : public Platform {
 public:
  [[nodiscard]] c10::DeviceType device_type() const override { return c10::kCUDA; }

  [[nodiscard]] std::string identity(c10::Device device) const override {
    cudaDeviceProp properties{};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device.index()));
    // NCCL takes ranks whose NCCL_HOSTID differs for ranks of different machines, and lets those share a GPU.
    return std::string(std::begin(properties.uuid.bytes), std::end(properties.uuid.bytes)) +
           environment_variable("NCCL_HOSTID");
  }

  [[nodiscard]] void* handle(c10::Stream stream) const override { return c10::cuda::CUDAStream(stream).stream(); }

  [[nodiscard]] std::vector<std::string> probe_command() const override {
    const std::string path = probe_path();
    return path.empty() ? std::vector<std::string>() : std::vector{path};
  }
};

} // namespace

std::shared_ptr<const Platform> cuda_platform() {
  return std::make_shared<CudaPlatform>();
}

} // namespace dt::comm::nccl
