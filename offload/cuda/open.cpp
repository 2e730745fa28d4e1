#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda_runtime_api.h>
#include <fmt/format.h>
#include <torch/version.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "offload/backend.h"
#include "offload/cuda/allocations.h"
#include "offload/cuda/allocators.h"
#include "offload/cuda/driver.h"

namespace dt::offload {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;

/// Of the budget, the most that one convolution takes as its workspace. It is half of what a plan keeps in reserve.
constexpr std::int64_t kWorkspaceDivisor = 32;
/// The last build with kernels for Maxwell, Pascal and Volta, and for drivers before 580.
constexpr const char* kTorchForCuda12 = "torch 2.14 for CUDA 12.6 (2.14.0+cu126)";

/// A failed call stays the thread's last error, which LibTorch would blame on its next kernel.
bool succeeded(cudaError_t status) {
  if (status != cudaSuccess) {
    static_cast<void>(cudaGetLastError());
  }
  return status == cudaSuccess;
}

cudaDeviceProp properties_of(int device) {
  cudaDeviceProp properties{};
  C10_CUDA_CHECK(cudaGetDeviceProperties(&properties, device));
  return properties;
}

CudaObstacle old_driver(const cuda::Driver& driver) {
  constexpr int kMajor = CUDART_VERSION / 1000;
  const std::string remedy = fmt::format("Install NVIDIA's driver {} or a later one", kMajor >= 13 ? 580 : 525);
  return {
      fmt::format("the NVIDIA driver supports CUDA up to {}, and torch {} was built for CUDA {}",
                  cuda::version_text(driver.cuda_version), TORCH_VERSION, cuda::version_text(CUDART_VERSION)),
      driver.cuda_version / 1000 == 12 ? fmt::format("{}, or build dt against {}", remedy, kTorchForCuda12) : remedy};
}

CudaObstacle no_kernels(const cudaDeviceProp& card) {
  const int capability = (card.major * 10) + card.minor;
  CudaObstacle obstacle{fmt::format("torch {} for CUDA {} has no kernels for the {}, of compute capability {}.{}",
                                    TORCH_VERSION, cuda::version_text(CUDART_VERSION), card.name, card.major,
                                    card.minor)};
  if (capability < 50) {
    obstacle.remedy = "No torch that dt can use has any. Choose another GPU with --gpu_ids";
  } else if (capability < 75) {
    obstacle.remedy = fmt::format("Install {}, and build dt against it", kTorchForCuda12);
  } else {
    obstacle.remedy = "Install the newest torch, for the newest CUDA, and build dt against it";
  }
  return obstacle;
}

CudaObstacle missing_gpu() {
  return {fmt::format(R"(the GPUs "{}" were chosen, and this machine does not have all of them)",
                      cuda::chosen_gpus().value_or("")),
          "Give --gpu_ids or CUDA_VISIBLE_DEVICES only numbers that nvidia-smi lists"};
}

/// LibTorch reads its variables at the first use of its allocator.
std::optional<CudaObstacle> check_allocator_settings() {
  try {
    static_cast<void>(allocator_settings());
    at::globalContext().lazyInitDevice(c10::kCUDA);
    return std::nullopt;
  } catch (const c10::Error& error) {
    if (std::getenv("PYTORCH_ALLOC_CONF") == nullptr && std::getenv("PYTORCH_CUDA_ALLOC_CONF") == nullptr) {
      throw;
    }
    return CudaObstacle{fmt::format("LibTorch's allocator does not start ({})", error.what_without_backtrace()),
                        "Mend or unset PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF"};
  }
}

/// cuDNN would take whatever its fastest engine wants. It reads this variable, in MiB, at its first convolution.
void bound_workspaces(std::int64_t budget) {
  constexpr const char* kVariable = "CUDNN_CONV_WSCAP_DBG";
  static const bool set_by_user = std::getenv(kVariable) != nullptr;
  const std::int64_t limit = std::max<std::int64_t>((budget / kWorkspaceDivisor) >> 20, 1);
  ::setenv(kVariable, std::to_string(limit).c_str(), /*replace=*/set_by_user ? 0 : 1);
}

/// The list of architectures in LibTorch's headers need not be that of the library which was loaded, so this tries.
std::optional<CudaObstacle> try_a_kernel(c10::Device device) {
  try {
    at::empty({1}, device).fill_(1);
    return std::nullopt;
  } catch (const c10::Error& error) {
    const std::string_view text = error.what_without_backtrace();
    for (const cudaError_t cause :
         {cudaErrorNoKernelImageForDevice, cudaErrorInvalidDeviceFunction, cudaErrorUnsupportedPtxVersion}) {
      if (text.find(cudaGetErrorString(cause)) != std::string_view::npos) {
        return no_kernels(properties_of(device.index()));
      }
    }
    throw;
  }
}

/// What the engines of this process, which are made on one thread, know of a GPU between them.
struct CardUse {
  int engines = 0;
  /// The limit that the program had set itself, before the first of them.
  double own_fraction = 1;
  std::int64_t available = 0;
};

CardUse& use_of(c10::DeviceIndex index) {
  static auto* const uses = new std::map<c10::DeviceIndex, CardUse>; // An engine may outlive static destructors.
  return (*uses)[index];
}

/// What LibTorch's allocator may reserve on the current device, beside `sharers` - 1 other ranks.
std::int64_t available_bytes(c10::DeviceIndex index, int sharers) {
  std::size_t free = 0;
  std::size_t total = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  const std::int64_t held = allocator::getDeviceStats(index).reserved_bytes[0].current;
  const std::int64_t share = static_cast<std::int64_t>(free) / sharers;
  // A plan's engine follows one that has started the libraries. What they took since came out of the margin already.
  std::int64_t& available = use_of(index).available;
  available = std::max(held + budget_within(share), std::min(available, held + share));
  return available;
}

} // namespace

std::optional<CudaObstacle> cuda_unavailable() {
  if (c10::is_privateuse1_backend_registered()) {
    return CudaObstacle{"this process already uses the simulated device"};
  }
  const auto driver = cuda::driver_with_gpu();
  if (!driver) {
    return CudaObstacle{"no GPU was found"};
  }
  if (driver->wrong_choice) {
    return missing_gpu();
  }
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (succeeded(status)) {
    return std::nullopt;
  }
  if (status == cudaErrorInsufficientDriver) {
    return old_driver(*driver);
  }
  return CudaObstacle{fmt::format("CUDA does not start ({})", cudaGetErrorString(status)),
                      "See what nvidia-smi says; after an update of the driver, restart the machine"};
}

CudaCard take_cuda_card(std::optional<int> local_rank) {
  if (auto obstacle = check_allocator_settings()) {
    return {.obstacle = std::move(obstacle)};
  }
  const int visible = static_cast<unsigned char>(c10::cuda::device_count());
  // CUDA drops a number that names no GPU, and all after it, so ranks would share the GPUs before it.
  if (local_rank >= visible && std::ranges::count(cuda::chosen_gpus().value_or(""), ',') >= visible) {
    return {.obstacle = missing_gpu()};
  }
  const auto index = local_rank ? static_cast<c10::DeviceIndex>(*local_rank % visible) : c10::cuda::current_device();
  const cudaDeviceProp properties = properties_of(index);
  CudaCard card{.uuid = {std::begin(properties.uuid.bytes), std::end(properties.uuid.bytes)}};
  if (const cudaError_t status = cudaSetDevice(index); !succeeded(status)) { // It makes the context.
    card.obstacle = {fmt::format("the {} cannot be opened ({})", properties.name, cudaGetErrorString(status)),
                     "End what else uses it, or choose another GPU with --gpu_ids"};
    return card;
  }
  c10::cuda::set_device(index);
  // This comes before the first allocation.
  if (cuda::prefer_expandable_segments(index).empty() && !cuda::can_map_memory(index)) {
    card.obstacle = {"expandable segments were asked for, and this driver cannot map them, as under WSL2 before R615",
                     "Update it, or take expandable_segments out of PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF"};
    return card;
  }
  card.obstacle = try_a_kernel({c10::kCUDA, index});
  allocator::emptyCache();
  return card;
}

Backend open_cuda(const BackendRequest& request) {
  const c10::DeviceIndex index = c10::cuda::current_device();
  const cudaDeviceProp card = properties_of(index);
  const auto total = static_cast<double>(card.totalGlobalMem);
  CardUse& use = use_of(index);
  if (use.engines++ == 0) {
    use.own_fraction = std::min(allocator::getMemoryFraction(index), 1.0); // cudaMallocAsync's default is far above 1.
  }
  const std::int64_t available = available_bytes(index, request.sharers);
  const std::int64_t budget =
      std::min({request.budget.value_or(available), available, static_cast<std::int64_t>(use.own_fraction * total)});
  allocator::setMemoryFraction(request.is_toy ? 1 : static_cast<double>(budget) / total, index);
  cuda::allocations().tensor_limit = request.is_toy ? std::optional(budget) : std::nullopt;
  bound_workspaces(budget);
  cuda::fall_back_to_pageable_memory();

  return {.device = c10::Device(c10::kCUDA, index),
          .budget = budget,
          .pin =
              [index](void* data, std::size_t bytes) {
                const c10::cuda::CUDAGuard guard(index);
                return succeeded(cudaHostRegister(data, bytes, cudaHostRegisterPortable));
              },
          .unpin =
              [](void* data) {
                succeeded(cudaHostUnregister(data)); // No guard, which could throw in a deleter: any device will do.
              },
          .close =
              [&use, index] {
                if (--use.engines == 0) {
                  allocator::setMemoryFraction(use.own_fraction, index);
                }
              },
          .architecture = {.compute_capability = (card.major * 10) + card.minor,
                           .multiprocessors = card.multiProcessorCount},
          .why_fragmenting = cuda::prefer_expandable_segments(index),
          .counts_gaps = !request.is_toy,
          .refusals = [] { return cuda::allocations().refusals.load(); },
          .observe = [](std::function<void()> observer) { cuda::allocations().observer = std::move(observer); },
          .lift_budget =
              [index] {
                allocator::setMemoryFraction(1, index);
                cuda::allocations().tensor_limit.reset();
              }};
}

} // namespace dt::offload
