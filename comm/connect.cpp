#include <c10/core/impl/VirtualGuardImpl.h>

#include <stdexcept>
#include <utility>

#include "comm/communicator.h"
#include "comm/mpi_communicator.h"
#include "comm/nccl_communicator.h"
#include "comm/shared_communicator.h"

namespace dt::comm {

std::unique_ptr<Communicator> connect(World& world, at::Device device) {
  const std::vector<std::string> kinds = world.all_gather_text(c10::DeviceTypeName(device.type(), true));
  for (std::size_t rank = 1; rank < kinds.size(); ++rank) {
    if (kinds[rank] != kinds.front()) {
      throw std::runtime_error("rank 0 runs on " + kinds.front() + ", but rank " + std::to_string(rank) + " on " +
                               kinds[rank] + ". Give all ranks one kind of device with --device.");
    }
  }
  if (!world.has_peers()) {
    return connect_mpi(world, device);
  }
  if (device.is_cpu()) {
    std::unique_ptr<Communicator> shared = connect_shared(world);
    return shared ? std::move(shared) : connect_mpi(world, device);
  }
  if (!device.has_index()) {
    device = c10::impl::VirtualGuardImpl(device.type()).getDevice();
  }
  NcclAttempt nccl = connect_nccl(world, device);
  return nccl.communicator ? std::move(nccl.communicator) : connect_mpi(world, device, nccl.reason);
}

} // namespace dt::comm
