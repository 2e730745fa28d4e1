// The little of NVML that LibTorch uses. It sees every GPU of the machine, and does not start the driver.

#include "simulator/cuda/log.h"
#include "simulator/cuda/settings.h"
#include "simulator/cuda/stubs.h"

namespace dt::stand_in {

constexpr int kNvmlNotSupported = 3;

DT_RETURNS(nvmlInit, 0)
DT_RETURNS(nvmlInit_v2, 0)
DT_RETURNS(nvmlShutdown, 0)
DT_RETURNS(nvmlSystemGetCudaDriverVersion_v2, (*out = settings().driver, 0), int* out)
DT_RETURNS(nvmlDeviceGetCount_v2, (*out = settings().cards, 0), int* out)
DT_RETURNS(nvmlDeviceGetHandleByPciBusId_v2, 0)
DT_RETURNS(nvmlDeviceGetNvLinkRemoteDeviceType, kNvmlNotSupported)
DT_RETURNS(nvmlDeviceGetNvLinkRemotePciInfo_v2, kNvmlNotSupported)
DT_RETURNS(nvmlDeviceGetGpuFabricInfoV, kNvmlNotSupported)

// LibTorch's allocator asks this for each of its out-of-memory messages, and at no other time. Nothing else tells the
// stand-in of an allocation that a budget stopped.
DT_RETURNS(nvmlDeviceGetComputeRunningProcesses, (count(Count::OutOfMemoryErrors), *out = 0, 0), void*, unsigned* out)

} // namespace dt::stand_in
