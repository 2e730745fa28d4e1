#include <fmt/format.h>

#include <stdexcept>

#include "offload/backend.h"
#include "offload/cuda/driver.h"

namespace dt::offload {

std::optional<CudaObstacle> cuda_unavailable() {
  if (const auto driver = cuda::driver_with_gpu()) {
    return CudaObstacle{"this machine has a GPU, but dt was built without CUDA",
                        fmt::format("Install a torch for CUDA {} or an older one, and build dt against it with "
                                    "DT_WITH_CUDA on",
                                    cuda::version_text(driver->cuda_version))};
  }
  return CudaObstacle{"dt was built without CUDA"};
}

CudaCard take_cuda_card(std::optional<int> /*local_rank*/) {
  throw std::logic_error("dt was built without CUDA");
}

Backend open_cuda(const BackendRequest& /*request*/) {
  throw std::logic_error("dt was built without CUDA");
}

} // namespace dt::offload
