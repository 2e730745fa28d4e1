// The CUDA runtime's devices, memory, streams and events. All work is over as soon as it is issued.
//
// The runtime's own header is left out, so that a function can omit the trailing arguments that it ignores.

#include <dlfcn.h>
#include <driver_types.h>
#include <sys/mman.h>

#include <chrono>
#include <string>
#include <utility>

#include "simulator/cuda/capacity.h"
#include "simulator/cuda/cards.h"
#include "simulator/cuda/log.h"
#include "simulator/cuda/memory.h"
#include "simulator/cuda/settings.h"
#include "simulator/cuda/stubs.h"
#include "simulator/cuda/timeline.h"

namespace dt::stand_in {
namespace {

/// An event is the moment of its last record, on the host's clock and in modelled time.
struct Event {
  std::chrono::steady_clock::time_point recorded;
  double modelled = 0;
};

/// The version of the runtime that the process has loaded, whose place this library takes.
int runtime_version() {
  static const int version = [] {
    for (const int major : {13, 12}) {
      void* library = ::dlopen(("libcudart.so." + std::to_string(major)).c_str(), RTLD_LAZY | RTLD_NOLOAD);
      if (library != nullptr) {
        return 1000 * major;
      }
    }
    return settings().driver;
  }();
  return version;
}

cudaError_t wait_on_host(const char* call, double until) {
  hold_host(until);
  count(Count::HostWaits);
  return enter_context(call);
}

} // namespace

extern "C" {

cudaError_t cudaGetLastError() {
  return std::exchange(last_error(), cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  return last_error();
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = settings().driver;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (settings().driver < runtime_version()) {
    return fail(cudaErrorInsufficientDriver);
  }
  *count = static_cast<int>(visible_cards().size());
  return enter_driver(__func__);
}

cudaError_t cudaSetDevice(int device) {
  if (const cudaError_t error = enter_driver(__func__)) {
    return error;
  }
  if (!is_device(device)) {
    return refuse(cudaErrorInvalidDevice, __func__, "there is no such device");
  }
  current_device() = device;
  return enter_context(__func__);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  int ignored = 0;
  const cudaError_t error = read_attribute(&ignored, cudaDevAttrWarpSize, device);
  if (error == cudaSuccess) {
    *properties = properties_of(device);
  }
  return error;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return read_attribute(value, attribute, device);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                             unsigned long long /*flags*/, cudaDriverEntryPointQueryResult* found) {
  static void* const self = ::dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  void* second_version = ::dlsym(self, (std::string(name) + "_v2").c_str());
  *function = second_version != nullptr ? second_version : ::dlsym(self, name);
  if (found != nullptr) {
    *found = *function != nullptr ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  }
  return cudaSuccess;
}

DT_ANSWERS(cudaGetDevice, current_device(), int* out)
DT_ANSWERS(cudaDeviceCanAccessPeer, 0, int* out)

cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  *data = nullptr;
  if (const cudaError_t error = enter_context(__func__); error != cudaSuccess || bytes == 0) {
    return error;
  }
  if (!commit(current_device(), whole_granules(bytes))) {
    return fail(cudaErrorMemoryAllocation);
  }
  *data = reserve_addresses(bytes);
  if (*data == nullptr) {
    release(current_device(), whole_granules(bytes));
    return fail(cudaErrorMemoryAllocation);
  }
  map_range(*data, {bytes, current_device()});
  count(Count::Mallocs);
  return cudaSuccess;
}

cudaError_t cudaFree(void* data) {
  if (const cudaError_t error = enter_context(__func__); error != cudaSuccess || data == nullptr) {
    return error;
  }
  const auto range = unmap_range(data);
  if (!range) {
    return refuse(cudaErrorInvalidValue, __func__, "no allocation starts there");
  }
  free_addresses(data, range->bytes);
  release(range->device, whole_granules(range->bytes));
  return cudaSuccess;
}

// The pool of the allocator cudaMallocAsync keeps nothing, and reports what the process holds for each of its figures.
DT_RETURNS(cudaMallocAsync, cudaMalloc(data, bytes), void** data, std::size_t bytes)
DT_RETURNS(cudaFreeAsync, cudaFree(data), void* data)
DT_MAKES(cudaDeviceGetDefaultMemPool)
DT_SUCCEEDS(cudaMemPoolSetAttribute)
DT_SUCCEEDS(cudaMemPoolTrimTo)
DT_ANSWERS(cudaMemPoolGetAttribute, committed_bytes(), cudaMemPool_t, cudaMemPoolAttr, std::uint64_t* out)
DT_SUCCEEDS(cudaDeviceSetGraphMemAttribute)
DT_ANSWERS(cudaDeviceGetGraphMemAttribute, 0, int, cudaGraphMemAttributeType, std::uint64_t* out)

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  const cudaError_t error = enter_context(__func__);
  if (error == cudaSuccess) {
    *free = free_on_card(visible_cards().at(current_device()));
    *total = settings().memory_bytes;
  }
  return error;
}

cudaError_t cudaHostRegister(void* data, std::size_t bytes) {
  const cudaError_t error = enter_context(__func__);
  return error != cudaSuccess ? error : pin(__func__, data, bytes);
}

cudaError_t cudaHostUnregister(void* data) {
  if (const cudaError_t error = enter_driver(__func__)) {
    return error;
  }
  return unpin(data) ? cudaSuccess : refuse(cudaErrorHostMemoryNotRegistered, __func__, "no pinned range starts there");
}

cudaError_t cudaHostAlloc(void** data, std::size_t bytes) {
  *data = nullptr;
  if (const cudaError_t error = enter_context(__func__); error != cudaSuccess || bytes == 0) {
    return error;
  }
  void* pages = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) {
    return fail(cudaErrorMemoryAllocation);
  }
  if (const cudaError_t error = pin(__func__, pages, bytes)) {
    ::munmap(pages, bytes);
    return error;
  }
  *data = pages;
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** data, std::size_t bytes) {
  return cudaHostAlloc(data, bytes);
}

cudaError_t cudaFreeHost(void* data) {
  if (const auto range = unpin(data)) {
    ::munmap(data, range->bytes);
  } else if (data != nullptr) {
    return refuse(cudaErrorInvalidValue, __func__, "no pinned allocation starts there");
  }
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = attributes_of(pointer);
  return enter_driver(__func__);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) {
  return copy(__func__, to, from, bytes, kind);
}

cudaError_t cudaMemcpy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) {
  count(Count::HostWaits);
  return copy(__func__, to, from, bytes, kind);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int /*to_device*/, const void* from, int /*from_device*/, std::size_t bytes) {
  return copy(__func__, to, from, bytes, cudaMemcpyDeviceToDevice);
}

cudaError_t cudaMemsetAsync(void* data, int value, std::size_t bytes) {
  if (const cudaError_t error = enter_context(__func__)) {
    return error;
  }
  if (!on_device(data, bytes)) {
    return refuse(cudaErrorInvalidValue, __func__, "that is not device memory");
  }
  write_values(data, bytes,
               holds_values(bytes) ? Values(std::in_place, bytes, static_cast<std::byte>(value)) : Values());
  return cudaSuccess;
}

cudaError_t cudaMemset(void* data, int value, std::size_t bytes) {
  return cudaMemsetAsync(data, value, bytes);
}

DT_MAKES(cudaStreamCreate)
DT_MAKES(cudaStreamCreateWithFlags)
DT_MAKES(cudaStreamCreateWithPriority)
DT_ANSWERS(cudaStreamGetPriority, 0, cudaStream_t, int* out)
DT_ANSWERS(cudaStreamIsCapturing, cudaStreamCaptureStatusNone, cudaStream_t, cudaStreamCaptureStatus* out)
DT_ANSWERS(cudaStreamGetCaptureInfo, cudaStreamCaptureStatusNone, cudaStream_t, cudaStreamCaptureStatus* out)
DT_SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
DT_SUCCEEDS(cudaStreamDestroy)
DT_SUCCEEDS(cudaStreamQuery)
DT_SUCCEEDS(cudaEventQuery)

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return enter_driver(__func__);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, const Event* event) {
  hold_stream(stream, event->modelled);
  return enter_driver(__func__);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return wait_on_host(__func__, end_of(stream));
}

cudaError_t cudaDeviceSynchronize() {
  return wait_on_host(__func__, end_of_all());
}

cudaError_t cudaEventSynchronize(const Event* event) {
  hold_host(event->modelled);
  count(Count::HostWaits);
  return enter_driver(__func__);
}

cudaError_t cudaEventCreate(Event** event) {
  const cudaError_t error = enter_context(__func__);
  *event = error == cudaSuccess ? new Event : nullptr;
  return error;
}

cudaError_t cudaEventCreateWithFlags(Event** event) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventDestroy(const Event* event) {
  delete event;
  return enter_driver(__func__);
}

cudaError_t cudaEventRecord(Event* event, cudaStream_t stream) {
  *event = {std::chrono::steady_clock::now(), end_of(stream)};
  return enter_driver(__func__);
}

cudaError_t cudaEventRecordWithFlags(Event* event, cudaStream_t stream) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, const Event* start, const Event* end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->recorded - start->recorded).count();
  return enter_driver(__func__);
}

} // extern "C"
} // namespace dt::stand_in
