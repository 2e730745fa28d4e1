#include "offload/cuda/allocators.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/util/ScopeExit.h>
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <torch/version.h>

#include <mutex>
#include <utility>

#include "offload/backend.h"
#include "offload/cuda/driver.h"

namespace dt::offload::cuda {
namespace {

/// Calls the driver's function of that name, and says whether it succeeded.
#define DT_DRIVER_CALL(name, ...) call_driver<decltype(name)>(#name, __VA_ARGS__)

template <typename Function, typename... Arguments>
bool call_driver(const char* name, Arguments... arguments) {
  auto* const function = reinterpret_cast<Function*>(driver_function(name));
  return function != nullptr && function(arguments...) == CUDA_SUCCESS;
}

/// LibTorch's pinned allocator, but for what it cannot pin. A copy from or to pageable memory has finished with it when
/// its call returns, so such a block needs no event.
class PinnedIfPossible final : public at::HostAllocator {
 public:
  explicit PinnedIfPossible(at::HostAllocator& pinned) : pinned_(pinned) {}

  at::DataPtr allocate(std::size_t bytes) override {
    try {
      return pinned_.allocate(bytes);
    } catch (const c10::Error&) {
      static_cast<void>(cudaGetLastError());
      return c10::GetDefaultCPUAllocator()->allocate(bytes);
    }
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }
  bool record_event(void* data, void* context, c10::Stream stream) override {
    return pinned_.record_event(data, context, stream);
  }
  void empty_cache() override { pinned_.empty_cache(); }
  at::HostStats get_stats() override { return pinned_.get_stats(); }
  void reset_accumulated_stats() override { pinned_.reset_accumulated_stats(); }
  void reset_peak_stats() override { pinned_.reset_peak_stats(); }

  // The rest serves CUDA graphs and memory snapshots.
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 11
  void begin_allocate_to_pool(c10::MempoolId_t pool, std::function<bool(c10::Stream)> filter) override {
    pinned_.begin_allocate_to_pool(pool, std::move(filter));
  }
  void end_allocate_to_pool(c10::MempoolId_t pool) override { pinned_.end_allocate_to_pool(pool); }
  void release_pool(c10::MempoolId_t pool) override { pinned_.release_pool(pool); }
#endif
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16
  void create_pool(c10::MempoolId_t pool) override { pinned_.create_pool(pool); }
  void begin_allocate_current_thread_to_pool(c10::MempoolId_t pool) override {
    pinned_.begin_allocate_current_thread_to_pool(pool);
  }
  void end_allocate_current_thread_to_pool(c10::MempoolId_t pool) override {
    pinned_.end_allocate_current_thread_to_pool(pool);
  }
  int get_pool_use_count(c10::MempoolId_t pool) override { return pinned_.get_pool_use_count(pool); }
  bool retain_pool(c10::MempoolId_t pool) override { return pinned_.retain_pool(pool); }
  bool is_host_mem_pool(c10::MempoolId_t pool) override { return pinned_.is_host_mem_pool(pool); }
  void record_history(bool enabled, c10::CachingDeviceAllocator::CreateContextFn recorder, std::size_t most_entries,
                      c10::CachingDeviceAllocator::RecordContext when, bool clear) override {
    pinned_.record_history(enabled, recorder, most_entries, when, clear);
  }
  [[nodiscard]] bool is_history_enabled() const override { return pinned_.is_history_enabled(); }
  std::vector<at::HostSegmentInfo> get_segments() override { return pinned_.get_segments(); }
  std::vector<c10::CachingDeviceAllocator::TraceEntry> get_traces() override { return pinned_.get_traces(); }
  void record_external_register(void* data, std::size_t bytes) override {
    pinned_.record_external_register(data, bytes);
  }
  void record_external_unregister(void* data) override { pinned_.record_external_unregister(data); }
#endif

 private:
  at::HostAllocator& pinned_;
};

} // namespace

bool can_map_memory(int device) {
  // The flag for RDMA is what makes the last call fail under WSL2 before driver R615.
  int rdma = 0;
  DT_DRIVER_CALL(cuDeviceGetAttribute, &rdma, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, device);
  CUmemAllocationProp kind{};
  kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  kind.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  kind.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  kind.location.id = device;
  kind.allocFlags.gpuDirectRDMACapable = rdma != 0 ? 1 : 0;

  std::size_t bytes = 0;
  CUdeviceptr address = 0;
  if (!DT_DRIVER_CALL(cuMemGetAllocationGranularity, &bytes, &kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM) ||
      !DT_DRIVER_CALL(cuMemAddressReserve, &address, bytes, 0, 0, 0)) {
    return false;
  }
  const auto free_address = c10::make_scope_exit([&] { DT_DRIVER_CALL(cuMemAddressFree, address, bytes); });
  CUmemGenericAllocationHandle memory = 0;
  if (!DT_DRIVER_CALL(cuMemCreate, &memory, bytes, &kind, 0)) {
    return false;
  }
  const auto release = c10::make_scope_exit([&] { DT_DRIVER_CALL(cuMemRelease, memory); });
  if (!DT_DRIVER_CALL(cuMemMap, address, bytes, 0, memory, 0)) {
    return false;
  }
  const auto unmap = c10::make_scope_exit([&] { DT_DRIVER_CALL(cuMemUnmap, address, bytes); });
  const CUmemAccessDesc access{kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return DT_DRIVER_CALL(cuMemSetAccess, address, bytes, &access, 1);
}

std::string prefer_expandable_segments(int device) {
  if (c10::cuda::CUDACachingAllocator::name() != "native") {
    return "another allocator than LibTorch's own is in use";
  }
  if (!c10::cuda::CUDACachingAllocator::isEnabled()) {
    return "the allocator's cache is turned off, and with it the budget";
  }
  if (!allocator_settings().empty()) {
    return why_settings_fragment();
  }
  if (!can_map_memory(device)) {
    return "this driver cannot map them, as under WSL2 before R615";
  }
  c10::CachingAllocator::setAllocatorSettings("expandable_segments:True");
  return {};
}

void fall_back_to_pageable_memory() {
  static std::once_flag installed;
  std::call_once(installed, [] {
    at::setHostAllocator(c10::kCUDA, new PinnedIfPossible(*at::getHostAllocator(c10::kCUDA)), /*priority=*/1);
  });
}

} // namespace dt::offload::cuda
