// Kernels: the calls that nvcc generates to register and launch them. A launch is checked, counted and dropped.

#include <driver_types.h>
#include <vector_types.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "simulator/cuda/cards.h"
#include "simulator/cuda/log.h"
#include "simulator/cuda/memory.h"
#include "simulator/cuda/settings.h"
#include "simulator/cuda/stubs.h"

namespace dt::stand_in {
namespace {

template <typename Field>
Field field_at(const std::byte* start, std::size_t offset) {
  Field value;
  std::memcpy(static_cast<void*>(&value), start + offset, sizeof(Field)); // NOLINT(bugprone-sizeof-expression)
  return value;
}

} // namespace

/// The images that nvcc made of one source, for several architectures.
class FatBinary {
 public:
  explicit FatBinary(const std::byte* wrapper) : wrapper_(wrapper) {}

  [[nodiscard]] bool runs_here() {
    if (!runs_here_) {
      runs_here_ = has_image_for(settings().capability);
    }
    return *runs_here_;
  }

 private:
  // Machine code runs on later GPUs of the same major version, and PTX on any later GPU.
  [[nodiscard]] bool has_image_for(int capability) const {
    constexpr std::uint16_t kPtx = 1;
    const auto* header = field_at<const std::byte*>(wrapper_, 8);
    const std::byte* image = header + field_at<std::uint16_t>(header, 6);
    for (const std::byte* end = image + field_at<std::uint64_t>(header, 8); image < end;
         image += field_at<std::uint32_t>(image, 4) + field_at<std::uint64_t>(image, 8)) {
      const auto built_for = field_at<std::int32_t>(image, 28);
      if (built_for <= capability && (field_at<std::uint16_t>(image, 0) == kPtx || built_for / 10 == capability / 10)) {
        return true;
      }
    }
    return false;
  }

  const std::byte* wrapper_;
  std::optional<bool> runs_here_;
};

namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_map<const void*, FatBinary*> binaries;
};

Registry& registry() {
  static auto* const only = new Registry; // Libraries register their kernels before this one's constructors have run.
  return *only;
}

/// A kernel that NVRTC compiled is not registered, and is made for the GPU.
cudaError_t load(const char* call, const void* kernel) {
  if (const cudaError_t error = enter_context(call)) {
    return error;
  }
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().binaries.find(kernel);
  return found == registry().binaries.end() || found->second->runs_here() ? cudaSuccess
                                                                          : fail(cudaErrorNoKernelImageForDevice);
}

cudaError_t launch(const void* kernel, dim3 grid, dim3 block) {
  if (const cudaError_t error = load("cudaLaunchKernel", kernel)) {
    return error;
  }
  const std::uint64_t threads = std::uint64_t{block.x} * block.y * block.z;
  const auto within = [](std::uint64_t size, std::uint64_t most) { return size >= 1 && size <= most; };
  if (!within(threads, 1024) || !within(block.z, 64) || !within(grid.x, 0x7FFFFFFF) || !within(grid.y, 0xFFFF) ||
      !within(grid.z, 0xFFFF)) {
    return refuse(cudaErrorInvalidConfiguration, "cudaLaunchKernel", "the grid or the block is past CUDA's limits");
  }
  if (holds_all_values()) {
    std::fputs("dt: the simulated GPU runs PyTorch's operators, and no other CUDA kernel.\n", stderr);
    return refuse(cudaErrorNotSupported, "cudaLaunchKernel", "the kernel would compute nothing");
  }
  forget_values();
  count(Count::Kernels);
  return cudaSuccess;
}

/// What stands between the angle brackets of the thread's next launch.
struct Configuration {
  dim3 grid;
  dim3 block;
  std::size_t shared_bytes = 0;
  void* stream = nullptr;
};
thread_local Configuration next_launch;

} // namespace

extern "C" {

FatBinary* __cudaRegisterFatBinary(const std::byte* wrapper) {
  return new FatBinary(wrapper);
}

void __cudaRegisterFunction(FatBinary* binary, const void* kernel) {
  const std::scoped_lock lock(registry().mutex);
  registry().binaries[kernel] = binary;
}

DT_RETURNS(__cudaRegisterFatBinaryEnd, 0)
DT_RETURNS(__cudaUnregisterFatBinary, 0)
DT_RETURNS(__cudaRegisterVar, 0)
DT_RETURNS(__cudaInitModule, 1)

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, std::size_t shared_bytes, void* stream) {
  next_launch = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, std::size_t* shared_bytes, void** stream) {
  *grid = next_launch.grid;
  *block = next_launch.block;
  *shared_bytes = next_launch.shared_bytes;
  *stream = next_launch.stream;
  return cudaSuccess;
}

DT_RETURNS(__cudaGetKernel, (*out = kernel, 0), const void** out, const void* kernel)
DT_RETURNS(__cudaLaunchKernel, launch(kernel, grid, block), const void* kernel, dim3 grid, dim3 block)
DT_RETURNS(cudaLaunchKernel, launch(kernel, grid, block), const void* kernel, dim3 grid, dim3 block)
DT_RETURNS(cudaLaunchKernelExC, launch(kernel, config->gridDim, config->blockDim), const cudaLaunchConfig_t* config,
           const void* kernel)
DT_RETURNS(cuLaunchKernel, launch(kernel, {x, y, z}, {width, height, depth}), const void* kernel, unsigned x,
           unsigned y, unsigned z, unsigned width, unsigned height, unsigned depth)

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = settings().capability;
  return load(__func__, kernel);
}

DT_SUCCEEDS(cudaFuncSetAttribute)
DT_SUCCEEDS(cuFuncSetAttribute)
DT_SUCCEEDS(cuFuncSetCacheConfig)
DT_ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessor, 2, int* out)
DT_ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2, int* out)
DT_MAKES(cuModuleLoadData)
DT_MAKES(cuModuleGetFunction)
DT_SUCCEEDS(cuModuleUnload)
DT_SUCCEEDS(cuTensorMapEncodeTiled)

} // extern "C"
} // namespace dt::stand_in
