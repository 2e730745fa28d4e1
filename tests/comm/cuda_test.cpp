// A program of its own, since the simulator and CUDA never share a process, and it needs the real libnccl.

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdlib>

#include "comm/mpi_communicator.h"
#include "tests/comm/conformance.h"

namespace dt::comm {
namespace {

/// Collective. This rank's GPU, if every machine has enough of them.
std::optional<at::Device> card(World& world, bool shared) {
  const int cards =
      c10::impl::hasDeviceGuardImpl(at::kCUDA) ? c10::impl::getDeviceGuardImpl(at::kCUDA)->deviceCount() : 0;
  double lacking = cards < (shared ? 1 : world.local_size()) ? 1 : 0;
  world.all_reduce({&lacking, 1}, Combine::Max);
  if (lacking != 0) {
    return std::nullopt;
  }
  const at::Device device(at::kCUDA, static_cast<at::DeviceIndex>(shared ? 0 : world.local_rank()));
  c10::impl::getDeviceGuardImpl(at::kCUDA)->setDevice(device);
  return device;
}

const std::vector<Backend> kBackends{
    {.name = "Nccl",
     .prepare = [](World& world) { return card(world, std::getenv("NCCL_HOSTID") != nullptr); },
     .needs = "an NVIDIA GPU for each rank, or an NCCL_HOSTID for each",
     .transport = "NCCL",
     .huge = true},
    {.name = "SharedCard",
     .prepare = [](World& world) { return card(world, true); },
     .needs = "an NVIDIA GPU",
     .transport = "MPI through"},
    {.name = "StagedInManyRounds",
     .prepare = [](World& world) { return card(world, true); },
     .needs = "an NVIDIA GPU",
     .transport = "MPI through",
     .connect = [](World& world, at::Device device) { return connect_mpi(world, device, {}, 10'001); }},
};

INSTANTIATE_TEST_SUITE_P(, Conformance, testing::ValuesIn(kBackends), testing::PrintToStringParamName());

} // namespace
} // namespace dt::comm
