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
  void gather_bytes(const at::Tensor& buffer) override { move(World::Transfer::Gather, buffer, buffer); }

  void exchange_bytes(const at::Tensor& receive, const at::Tensor& send) override {
    move(World::Transfer::Exchange, receive, send);
  }

  void move(World::Transfer transfer, const at::Tensor& receive, const at::Tensor& send) {
    const std::size_t slice = send.nbytes() / world().size();
    const auto* source = static_cast<const std::byte*>(send.const_data_ptr());
    auto* target = static_cast<std::byte*>(receive.data_ptr());
    ring_->circulate(
        transfer, slice,
        [&](int to, std::size_t offset, std::span<std::byte> run) {
          const int part = transfer == World::Transfer::Gather ? world().rank() : to;
          std::memcpy(run.data(), source + (part * slice) + offset, run.size());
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
