#include "offload/homes/memory_home.h"

namespace dt::offload {
namespace {

/// A shard in host memory with a copy on the device, so that it crosses the link once for each update.
class MirroredHome final : public MemoryHome {
 public:
  MirroredHome(at::Tensor original, at::Tensor copy)
      : MemoryHome(Tier::Host, std::move(original)), copy_(std::move(copy)) {}

  void fetch(const at::Tensor& into, std::int64_t version) override {
    if (std::exchange(copied_version_, version) != version) {
      MemoryHome::fetch(copy_, version);
    }
    into.copy_(copy_, /*non_blocking=*/true);
  }

 private:
  at::Tensor copy_;
  std::int64_t copied_version_ = -1;
};

} // namespace

std::shared_ptr<Home> memory_home(const HomeRequest& request) {
  const auto on_device = [&](std::int64_t elements) {
    return request.resources.memory.on_device(request.purpose, elements, request.format.dtype()).zero_();
  };
  const Range shard = request.shard;
  if (request.mirrored) {
    return std::make_shared<MirroredHome>(request.host_memory(shard.size()), on_device(shard.size()));
  }
  const at::Tensor place = request.resident ? on_device(request.format.numel()) : at::Tensor();
  if (request.tier == Tier::Host) {
    return std::make_shared<MemoryHome>(Tier::Host, request.host_memory(shard.size()), place);
  }
  return std::make_shared<MemoryHome>(
      Tier::Device, request.resident ? place.narrow(0, shard.begin, shard.size()) : on_device(shard.size()), place);
}

} // namespace dt::offload
