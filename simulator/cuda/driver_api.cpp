// The CUDA driver's contexts, and the virtual memory calls behind expandable segments.

#include <cuda.h>

#include <cstdint>
#include <cstdio>
#include <utility>

#include "simulator/cuda/cards.h"
#include "simulator/cuda/log.h"
#include "simulator/cuda/memory.h"
#include "simulator/cuda/settings.h"
#include "simulator/cuda/stubs.h"

namespace dt::stand_in {
namespace {

/// A context's handle is one more than its device.
cudaError_t retain_context(std::intptr_t* context, int device) {
  const int before = std::exchange(current_device(), device);
  const cudaError_t error = enter_context("cuDevicePrimaryCtxRetain");
  current_device() = before;
  *context = device + 1;
  return error;
}

/// A handle of physical memory is the address of its Range.
CUresult create_memory(Range** handle, std::size_t bytes, const CUmemAllocationProp& kind) {
  if (bytes % kGranule != 0 || !is_device(kind.location.id)) {
    log_refusal("cuMemCreate", "the size is no multiple of the granularity, or there is no such device");
    return CUDA_ERROR_INVALID_VALUE;
  }
  if ((kind.requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) != 0) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  if (!commit(kind.location.id, bytes)) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  *handle = new Range{bytes, kind.location.id};
  return CUDA_SUCCESS;
}

CUresult release_memory(const Range* handle) {
  release(handle->device, handle->bytes);
  delete handle;
  return CUDA_SUCCESS;
}

CUresult map_memory(const void* start, std::size_t bytes, const Range& memory) {
  if (on_device(start) || bytes != memory.bytes) {
    log_refusal("cuMemMap", "the range is mapped already, or has another size than its memory");
    return CUDA_ERROR_INVALID_VALUE;
  }
  map_range(start, memory);
  count(Count::Maps);
  return CUDA_SUCCESS;
}

CUresult unmap_memory(const std::byte* start, std::size_t bytes) {
  for (const std::byte* next = start; next < start + bytes;) {
    const auto range = unmap_range(next);
    if (!range) {
      log_refusal("cuMemUnmap", "part of the range is not mapped");
      return CUDA_ERROR_INVALID_VALUE;
    }
    next += range->bytes;
  }
  return CUDA_SUCCESS;
}

} // namespace

DT_SUCCEEDS(cuInit)
DT_SUCCEEDS(cuCtxSetCurrent)
DT_RETURNS(cuDriverGetVersion, (*out = settings().driver, 0), int* out)
DT_RETURNS(cuGetErrorString, (*out = "an error of the CUDA stand-in", 0), int, const char** out)
DT_ANSWERS(cuDeviceGetCount, static_cast<int>(visible_cards().size()), int* out)
DT_ANSWERS(cuDeviceGet, device, int* out, int device)
DT_RETURNS(cuDeviceGetName, (std::snprintf(out, size, "%s", properties_of(device).name), 0), char* out, int size,
           int device)
DT_ANSWERS(cuDeviceTotalMem_v2, settings().memory_bytes, std::size_t* out)
DT_RETURNS(cuDeviceGetAttribute, read_attribute(out, attribute, device), int* out, int attribute, int device)
DT_ANSWERS(cuCtxGetCurrent, has_context(current_device()) ? current_device() + 1 : 0, std::intptr_t* out)
DT_ANSWERS(cuDevicePrimaryCtxGetState, has_context(device) ? 1 : 0, int device, unsigned*, int* out)
DT_RETURNS(cuDevicePrimaryCtxRetain, retain_context(out, device), std::intptr_t* out, int device)
// NVRTC asks for the driver's cache of kernels through it, and does without.
DT_RETURNS(cuGetExportTable, CUDA_ERROR_INVALID_VALUE)

DT_ANSWERS(cuMemGetAllocationGranularity, kGranule, std::size_t* out)
DT_RETURNS(cuMemAddressReserve, (*out = reserve_addresses(bytes)) != nullptr ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY,
           void** out, std::size_t bytes)
DT_RETURNS(cuMemAddressFree, (free_addresses(start, bytes), 0), void* start, std::size_t bytes)
DT_RETURNS(cuMemCreate, create_memory(out, bytes, *kind), Range** out, std::size_t bytes,
           const CUmemAllocationProp* kind)
DT_RETURNS(cuMemRelease, release_memory(handle), const Range* handle)
DT_RETURNS(cuMemMap, map_memory(start, bytes, *handle), const void* start, std::size_t bytes, std::size_t,
           const Range* handle)
DT_RETURNS(cuMemUnmap, unmap_memory(start, bytes), const std::byte* start, std::size_t bytes)
// This is the call that fails under WSL2 before driver R615, after all of the above have worked.
DT_RETURNS(cuMemSetAccess, settings().virtual_memory ? CUDA_SUCCESS : CUDA_ERROR_UNKNOWN)

// LibTorch will not start unless these exist.
#define DT_LACKS(name) DT_RETURNS(name, refuse(cudaErrorNotSupported, #name, "the stand-in does not have this call"))
DT_LACKS(cuMemGetAddressRange_v2)
DT_LACKS(cuMemExportToShareableHandle)
DT_LACKS(cuMemImportFromShareableHandle)
DT_LACKS(cuMemRetainAllocationHandle)
DT_LACKS(cuMemGetAllocationPropertiesFromHandle)
DT_LACKS(cuMemsetD32Async)
DT_LACKS(cuStreamWriteValue32_v2)

} // namespace dt::stand_in
