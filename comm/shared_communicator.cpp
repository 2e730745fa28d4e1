#include "comm/shared_communicator.h"

#include <cstring>
#include <utility>

#include "comm/ring.h"

namespace dt::comm {
namespace {

class SharedCommunicator final : public Communicator {
 public:
  SharedCommunicator(World& world, std::unique_ptr<Ring> ring)
      : Communicator(world, at::kCPU), ring_(std::move(ring)) {}

  [[nodiscard]] bool sums_pieces() const override { return true; }
  void check() override {} // A call has finished when it returns.
  [[nodiscard]] std::string description() const override { return "shared memory"; }

 private:
  void exchange_bytes(const at::Tensor& /*receive*/, const at::Tensor& /*send*/) override {
    TORCH_INTERNAL_ASSERT(false, "only a sum exchanges slices, and this back end sums pieces instead");
  }

  void gather_bytes(const at::Tensor& buffer) override {
    const std::size_t slice = buffer.nbytes() / world().size();
    auto* target = static_cast<std::byte*>(buffer.data_ptr());
    ring_->circulate(
        World::Transfer::Gather, slice,
        [&](int /*to*/, std::size_t offset, std::span<std::byte> run) {
          std::memcpy(run.data(), target + (world().rank() * slice) + offset, run.size());
        },
        [&](std::size_t offset, std::size_t bytes, std::span<const void*> runs) {
          for (std::size_t from = 0; from < runs.size(); ++from) {
            if (runs[from] != nullptr) {
              std::memcpy(target + (from * slice) + offset, runs[from], bytes);
            }
          }
        });
  }

  // The other ranks' terms are added where they lie, in their outboxes.
  void sum_pieces(const at::Tensor& result, Pieces pieces, float scale) override {
    const std::size_t slice = result.nbytes();
    const int rank = world().rank();
    auto* target = static_cast<std::byte*>(result.data_ptr());
    ring_->circulate(
        World::Transfer::Exchange, slice,
        [&](int to, std::size_t offset, std::span<std::byte> run) { copy_from(pieces, (to * slice) + offset, run); },
        [&](std::size_t offset, std::size_t bytes, std::span<const void*> runs) {
          sum_with(pieces, (rank * slice) + offset, runs, rank, result.scalar_type(), scale, {target + offset, bytes});
        });
  }

  std::unique_ptr<Ring> ring_;
};

} // namespace

std::unique_ptr<Communicator> connect_shared(World& world, std::size_t slot_bytes) {
  std::unique_ptr<Ring> ring = Ring::open(world, slot_bytes);
  return ring ? std::make_unique<SharedCommunicator>(world, std::move(ring)) : nullptr;
}

} // namespace dt::comm
