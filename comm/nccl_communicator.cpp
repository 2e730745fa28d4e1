#include "comm/nccl_communicator.h"

#include <c10/core/DeviceGuard.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <utility>

#include "comm/nccl/link.h"
#include "comm/nccl/probe.h"
#include "simulator/cuda_card.h"

namespace dt::comm {
namespace {

using nccl::Link;
using nccl::Platform;
using Probed = nccl::ProbeResult::Kind;

constexpr std::int64_t kSelfTestBytes = 4096;

struct Finding {
  bool usable = true;
  std::string note; // It tells the user what is unusual, or why NCCL is of no use.
};

/// What NCCL does is a fact about the process, since it reads its environment once. Like the making of a World,
/// connect() happens in one order on all ranks, so never on two threads at once.
struct Process {
  std::shared_ptr<const Platform> platform = nccl::cuda_platform();
  std::optional<Finding> finding;
};

Process& process() {
  static Process instance;
  return instance;
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(World& world, at::Device device, std::unique_ptr<Link> link, const std::string& note)
      : Communicator(world, device),
        link_(std::move(link)),
        description_("NCCL " + nccl::version() + (note.empty() ? "" : " " + note)) {}

  void check() override { link_->check(); }
  [[nodiscard]] std::string description() const override { return description_; }

 private:
  void gather_bytes(const at::Tensor& buffer) override { link_->gather(buffer); }
  void exchange_bytes(const at::Tensor& receive, const at::Tensor& send) override { link_->exchange(receive, send); }
  void sum_floats(const at::Tensor& buffer) override { link_->reduce_scatter(buffer); }
  [[nodiscard]] bool can_sum() const override { return true; }

  std::unique_ptr<Link> link_;
  std::string description_;
};

/// Collective. Runs `work`, and returns the first line of the lowest failing rank's error, or nothing.
template <class Work>
std::string first_failure(World& world, Work work) {
  std::string mine;
  try {
    work();
  } catch (const std::exception& error) {
    const std::string_view text = error.what();
    mine = fmt::format("rank {}: {}", world.rank(), text.substr(0, text.find('\n')));
  }
  const std::vector<std::string> all = world.all_gather_text(mine);
  const auto first = std::ranges::find_if_not(all, &std::string::empty);
  return first == all.end() ? std::string() : *first;
}

/// Collective. See Note [Why a child process].
Finding find_transport(World& world, const Platform& platform, at::Device device) {
  const nccl::ProbeResult plain = nccl::probe(world, platform, device, false);
  if (plain.kind != Probed::Fails) {
    return {true, plain.kind == Probed::Works ? "" : fmt::format("(not probed: {})", plain.reason)};
  }
  double chosen_by_user = std::getenv("NCCL_P2P_DISABLE") != nullptr ? 1 : 0;
  world.all_reduce({&chosen_by_user, 1}, Combine::Max);
  if (chosen_by_user != 0) {
    return {false, fmt::format("NCCL fails with NCCL_P2P_DISABLE as you set it ({})", plain.reason)};
  }
  const nccl::ProbeResult indirect = nccl::probe(world, platform, device, true);
  if (indirect.kind != Probed::Works) {
    return {false,
            fmt::format("NCCL fails with and without peer access ({}); NCCL_DEBUG=INFO says more", indirect.reason)};
  }
  setenv("NCCL_P2P_DISABLE", "1", 1); // NCCL has no other way to be told.
  return {true, fmt::format("without peer access, which fails here ({}); set NCCL_P2P_DISABLE=1 to start sooner",
                            plain.reason)};
}

} // namespace

void nccl::use_platform(std::shared_ptr<const Platform> platform) {
  process() = {.platform = std::move(platform)};
}

NcclAttempt connect_nccl(World& world, at::Device device) {
  auto& [platform, finding] = process();
  if (device.type() != platform->device_type()) {
    return {nullptr, "NCCL does not serve this device"};
  }
  const c10::DeviceGuard guard(device);
  const std::vector<std::string> gpus = world.all_gather_text(platform->identity(device));
  for (auto gpu = gpus.begin(); gpu != gpus.end(); ++gpu) {
    if (const auto first = std::ranges::find(gpus, *gpu); first != gpu) {
      return {nullptr, fmt::format("ranks {} and {} share a GPU", first - gpus.begin(), gpu - gpus.begin())};
    }
  }

  if (!finding) { // The probe's process would not have the simulated GPU.
    finding = sim::cuda_value_bytes() > 0 ? Finding() : find_transport(world, *platform, device);
  }
  if (!finding->usable) {
    return {nullptr, finding->note};
  }

  // Tested here too: there may have been no probe, or the program may have used NCCL before the variable was set.
  nccl::UniqueId id{};
  std::unique_ptr<Link> link;
  std::string failure = first_failure(world, [&] { id = world.rank() == 0 ? nccl::make_unique_id() : id; });
  if (failure.empty()) {
    world.broadcast(id, 0);
    failure = first_failure(world, [&] {
      link = std::make_unique<Link>(platform, Link::Place{world.rank(), world.size(), device}, id,
                                    [&world] { return world.abandoned(); });
      link->self_test(kSelfTestBytes);
    });
  }
  if (failure.empty()) {
    return {std::make_unique<NcclCommunicator>(world, device, std::move(link), finding->note), {}};
  }
  if (link) {
    link->abort();
  }
  finding = {false,
             fmt::format("NCCL fails in this process ({}); try NCCL_P2P_DISABLE=1, or NCCL_DEBUG=INFO", failure)};
  return {nullptr, finding->note};
}

} // namespace dt::comm
