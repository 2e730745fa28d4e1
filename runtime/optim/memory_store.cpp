#include "runtime/optim/state_store.h"

namespace dt::runtime {
namespace {

class MemoryStore final : public StateStore {
 public:
  MemoryStore(const RankContext& rank, const Bucket& bucket, const std::vector<StateArray>& arrays,
              offload::Pinned pinned)
      : whole_{.range = bucket.shard} {
    for (const StateArray& array : arrays) {
      whole_.arrays.push_back(
          rank.memory.on_host(Purpose::OptimizerState, bucket.shard.size() / array.block, array.dtype, pinned));
    }
  }

  void visit(Range /*range*/, Use /*use*/, const Visitor& visitor, std::uint32_t /*wanted*/) override {
    visitor(whole_);
  }

 private:
  StateWindow whole_;
};

} // namespace

std::unique_ptr<StateTier> host_tier(const RankContext& rank, const StateOptions& options) {
  return stored_tier(rank, options, [rank, options](const Bucket& bucket, const std::vector<StateArray>& arrays) {
    return std::make_unique<MemoryStore>(rank, bucket, arrays,
                                         options.streams(bucket) ? offload::Pinned::IfRoom : offload::Pinned::No);
  });
}

} // namespace dt::runtime
