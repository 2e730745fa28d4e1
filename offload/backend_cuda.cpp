#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda_runtime_api.h>

#include <algorithm>

#include "offload/backend.h"

namespace dt::offload {
namespace {

/// Left out of what is free: NCCL, cuBLAS and lazily loaded kernels take memory outside LibTorch's allocator.
constexpr std::int64_t kOutsideAllocator = std::int64_t{768} << 20;

/// A failed call stays the thread's last error, which LibTorch would blame on its next kernel.
bool succeeded(cudaError_t status) {
  if (status != cudaSuccess) {
    static_cast<void>(cudaGetLastError());
  }
  return status == cudaSuccess;
}

} // namespace

std::optional<CudaObstacle> cuda_unavailable() {
  if (c10::is_privateuse1_backend_registered()) {
    return CudaObstacle{"this process already uses the simulated device"};
  }
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (succeeded(status) && count > 0) {
    return std::nullopt;
  }
  int driver = 0; // Stays 0 where none is installed.
  if (status == cudaSuccess || status == cudaErrorNoDevice || !succeeded(cudaDriverGetVersion(&driver)) ||
      driver == 0) {
    return CudaObstacle{"no GPU was found"};
  }
  return CudaObstacle{cudaGetErrorString(status), /*surprising=*/true};
}

Backend open_cuda(const BackendRequest& request) {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  const int cards = static_cast<unsigned char>(c10::cuda::device_count());
  const int card = request.local_rank % cards;
  const int sharers = (request.local_size - card + cards - 1) / cards;
  const auto index = static_cast<c10::DeviceIndex>(card);
  c10::cuda::set_device(index);

  std::size_t free = 0;
  std::size_t total = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  const std::int64_t held = c10::cuda::CUDACachingAllocator::getDeviceStats(index).reserved_bytes[0].current;
  const std::int64_t share = static_cast<std::int64_t>(free) / sharers;
  const std::int64_t available = held + std::max(share - kOutsideAllocator, share / 2);

  int major = 0;
  int minor = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, card));
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, card));

  const double fraction_before = c10::cuda::CUDACachingAllocator::getMemoryFraction(index);
  if (request.budget) {
    const double fraction = static_cast<double>(*request.budget) / static_cast<double>(total);
    c10::cuda::CUDACachingAllocator::setMemoryFraction(std::min(fraction, 1.0), index);
  }
  return {.device = c10::Device(c10::kCUDA, index),
          .budget = std::min(request.budget.value_or(available), available),
          .pin =
              [index](void* data, std::size_t bytes) {
                const c10::cuda::CUDAGuard guard(index);
                return succeeded(cudaHostRegister(data, bytes, cudaHostRegisterPortable));
              },
          .unpin =
              [](void* data) {
                succeeded(cudaHostUnregister(data)); // No guard, which could throw in a deleter: any device will do.
              },
          .close = [=] { c10::cuda::CUDACachingAllocator::setMemoryFraction(fraction_before, index); },
          .compute_capability = (major * 10) + minor};
}

} // namespace dt::offload
