#include "offload/homes/memory_home.h"

namespace dt::offload {
namespace {

/// Where the device is the CPU, operators read host memory where it is, and nothing travels. The ranks of one machine
/// map their shards side by side, so an all-gather is only a barrier behind each rank's update.
///
/// No rank's update can overtake another's reading. It follows a joint task, which a rank joins only once it has
/// evicted the bucket, and an operator on the CPU has ended when it returns.
class InPlaceHome final : public MemoryHome {
 public:
  InPlaceHome(const at::Tensor& whole, Range shard, comm::World& world)
      : MemoryHome(Tier::Host, whole.narrow(0, shard.begin, shard.size()), whole), world_(world) {}

  void all_gather(comm::Communicator& /*communicator*/, const at::Tensor& /*whole*/) override { world_.barrier(); }
  [[nodiscard]] at::Tensor place_for_peers() const override { return place(); }

 private:
  comm::World& world_;
};

} // namespace

std::shared_ptr<Home> in_place_home(const HomeRequest& request) {
  const StoredFormat& format = request.format;
  const bool sees_whole = request.shared || request.shard.size() == format.numel();
  if (!request.resources.memory.device().backend().works_in_place || request.tier != Tier::Host ||
      format.is_encoded() || !sees_whole) {
    return nullptr;
  }
  return std::make_shared<InPlaceHome>(request.host_memory(format.numel()), request.shard, request.resources.world);
}

} // namespace dt::offload
