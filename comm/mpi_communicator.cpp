#include "comm/mpi_communicator.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <utility>

#include "comm/backoff.h"
#include "simulator/simulator.h"
#include "simulator/timing.h"

namespace dt::comm {
namespace {

std::span<std::byte> bytes_of(const at::Tensor& host) {
  return {static_cast<std::byte*>(host.data_ptr()), host.nbytes()};
}

/// It serves CPU tensors, and any device in a world of one, where nothing moves.
class DirectCommunicator final : public Communicator {
 public:
  DirectCommunicator(World& world, at::Device device) : Communicator(world, device) {}

  void check() override {} // A call has finished when it returns.
  [[nodiscard]] std::string description() const override { return world().size() == 1 ? "none (one rank)" : "MPI"; }

 private:
  void gather_bytes(const at::Tensor& buffer) override { world().all_gather(bytes_of(buffer)); }

  void exchange_bytes(const at::Tensor& receive, const at::Tensor& send) override {
    world().exchange(bytes_of(receive), bytes_of(send));
  }
};

/// Moves device tensors in rounds: a run of each slice goes down to the host, across, and up again.
class StagedCommunicator final : public Communicator {
 public:
  StagedCommunicator(World& world, at::Device device, std::string reason, std::int64_t staging_bytes)
      : Communicator(world, device),
        reason_(std::move(reason)),
        longest_run_(staging_bytes / 2 / world.size()),
        downloaded_(device.type()),
        uploaded_(device.type()) {
    TORCH_CHECK(longest_run_ > 0, staging_bytes, " bytes of staging are too few for ", world.size(), " ranks");
    const c10::DeviceGuard guard(device); // Pinning would otherwise open a context on the first GPU.
    try {
      staging_ = at::empty({staging_bytes}, at::TensorOptions(at::kByte).pinned_memory(true));
      pinned_ = staging_.is_pinned();
    } catch (const std::runtime_error&) {
      use_pageable(staging_bytes);
    } catch (const c10::Error&) {
      use_pageable(staging_bytes);
    }
  }

  ~StagedCommunicator() override {
    try {
      await(uploaded_);
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): a failed device has nothing left to wait for.
    }
  }

  void check() override {} // Only copies outlast a call, and the stream reports their errors.

  [[nodiscard]] std::string description() const override {
    return std::string("MPI through ") + (pinned_ ? "pinned" : "pageable (pinning failed)") + " host memory" +
           (reason_.empty() ? "" : ", since " + reason_);
  }

 private:
  void use_pageable(std::int64_t bytes) {
    staging_ = at::empty({bytes}, at::kByte);
    pinned_ = false;
  }

  void gather_bytes(const at::Tensor& buffer) override {
    const int rank = world().rank();
    const std::int64_t slice = buffer.numel() / world().size();
    for (std::int64_t start = 0; start < slice; start += longest_run_) {
      const std::int64_t run = std::min(longest_run_, slice - start);
      const at::Tensor staged = staging_.narrow(0, 0, run * world().size());
      await(uploaded_);
      staged.narrow(0, rank * run, run).copy_(buffer.narrow(0, rank * slice + start, run), pinned_);
      finish_downloads(buffer.device());
      world().all_gather(bytes_of(staged));
      upload(buffer, start, staged);
    }
  }

  void exchange_bytes(const at::Tensor& receive, const at::Tensor& send) override {
    const int ranks = world().size();
    const std::int64_t slice = send.numel() / ranks;
    for (std::int64_t start = 0; start < slice; start += longest_run_) {
      const std::int64_t run = std::min(longest_run_, slice - start);
      const at::Tensor incoming = staging_.narrow(0, 0, run * ranks);
      const at::Tensor outgoing = staging_.narrow(0, longest_run_ * ranks, run * ranks);
      for (int r = 0; r < ranks; ++r) {
        if (r != world().rank()) {
          outgoing.narrow(0, r * run, run).copy_(send.narrow(0, r * slice + start, run), pinned_);
        }
      }
      finish_downloads(send.device());
      await(uploaded_);
      world().exchange(bytes_of(incoming), bytes_of(outgoing));
      upload(receive, start, incoming);
    }
  }

  /// Copies each other rank's run from `staged` to `start` in its slice of `buffer`.
  void upload(const at::Tensor& buffer, std::int64_t start, const at::Tensor& staged) {
    const int ranks = world().size();
    const std::int64_t slice = buffer.numel() / ranks;
    const std::int64_t run = staged.numel() / ranks;
    for (int r = 0; r < ranks; ++r) {
      if (r != world().rank()) {
        buffer.narrow(0, r * slice + start, run).copy_(staged.narrow(0, r * run, run), pinned_);
      }
    }
    uploaded_.record(current_stream(buffer.device()));
  }

  void finish_downloads(at::Device on) {
    downloaded_.record(current_stream(on));
    await(downloaded_);
  }

  static c10::Stream current_stream(at::Device on) { return c10::impl::VirtualGuardImpl(on.type()).getStream(on); }

  // Event::synchronize() would spin on CUDA. An event that was never recorded counts as reached.
  static void await(const c10::Event& event) {
    for (const Backoff backoff; !event.query();) {
      backoff.pause();
    }
  }

  std::string reason_;
  std::int64_t longest_run_;
  at::Tensor staging_; // It holds the incoming runs, and then the outgoing ones.
  bool pinned_ = true;
  c10::Event downloaded_;
  c10::Event uploaded_; // The incoming half may be written again. The next call may be on another stream.
};

/// Exchanges nothing. What would arrive is uploaded from staging memory that is never written, which on a device that
/// follows shapes alone costs the link's time and touches no byte. It stands for NCCL, whose rings enter each machine
/// once.
class RehearsedCommunicator final : public Communicator {
 public:
  RehearsedCommunicator(World& world, at::Device device, std::int64_t staging_bytes) : Communicator(world, device) {
    if (!device.is_cpu()) {
      staging_ = at::empty({staging_bytes}, at::TensorOptions(at::kByte).pinned_memory(true));
    }
  }

  void check() override {}
  [[nodiscard]] std::string description() const override { return "none (a rehearsal)"; }

 private:
  void gather_bytes(const at::Tensor& buffer) override { take_in(buffer, world().size() - 1); }
  void sum_floats(const at::Tensor& buffer) override { gather_bytes(buffer.view(at::kByte)); }
  [[nodiscard]] bool can_sum() const override { return true; }

  void exchange_bytes(const at::Tensor& receive, const at::Tensor& /*send*/) override {
    take_in(receive, world().local_size() * (world().size() - world().local_size()));
  }

  /// The other ranks' slices come over the link, while `remote_slices` enter the machine. The slower way sets the time.
  void take_in(const at::Tensor& buffer, int remote_slices) const {
    if (!staging_.defined()) {
      return;
    }
    const std::int64_t slice = buffer.numel() / world().size();
    for (std::int64_t start = slice; start < buffer.numel(); start += staging_.numel()) {
      const std::int64_t run = std::min(staging_.numel(), buffer.numel() - start);
      buffer.narrow(0, start, run).copy_(staging_.narrow(0, 0, run), /*non_blocking=*/true);
    }
    const sim::Profile profile = sim::options().profile;
    const double link = static_cast<double>(buffer.numel() - slice) / profile.upload_bytes;
    const double network = static_cast<double>(slice * remote_slices) / profile.network_bytes;
    if (world().local_size() < world().size() && network > link) {
      sim::occupy_stream(network - link);
    }
  }

  at::Tensor staging_;
};

} // namespace

std::unique_ptr<Communicator> connect_mpi(World& world, at::Device device, const std::string& reason,
                                          std::int64_t staging_bytes) {
  if (world.size() > 1 && !world.has_peers()) {
    return std::make_unique<RehearsedCommunicator>(world, device, staging_bytes);
  }
  if (device.is_cpu() || world.size() == 1) {
    return std::make_unique<DirectCommunicator>(world, device);
  }
  return std::make_unique<StagedCommunicator>(world, device, reason, staging_bytes);
}

} // namespace dt::comm
