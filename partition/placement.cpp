#include "partition/placement.h"

#include <algorithm>
#include <bit>
#include <iostream>
#include <limits>

#include "comm/sharing.h"
#include "dt/errors.h"

namespace dt::partition {
namespace {

using offload::HomeRequest;
using offload::Memory;
using offload::Tier;

/// About a millisecond on the link, so that starting a transfer costs little beside it.
constexpr std::int64_t kBucketSize = std::int64_t{32} << 20;
/// The CPU has no link to keep busy, and holds about three buckets of gradients that wait for their sum.
constexpr std::int64_t kCpuBucketSize = std::int64_t{8} << 20;
/// The most host memory that a trained parameter takes, which it does in fp16 with accumulation.
constexpr std::int64_t kMostTrainedBytes = 18;

/// A Python process with CUDA's libraries takes about this much of the host beside what the ledger counts.
constexpr std::int64_t kLeastUnseenWithCuda = std::int64_t{3} << 30;
/// Paging takes the room of about six buckets and reducing that of three, so on a small GPU they are this part of it.
constexpr std::int64_t kBucketsOnSmallGpu = 64;
constexpr std::int64_t kLeastBucketSize = std::int64_t{64} << 10;

/// Decides the homes of one model's buckets.
class Placer {
 public:
  Placer(const RankContext& rank, const Placement& placement, std::span<const Applicant> applicants)
      : rank_(rank), resources_{rank.memory, rank.world, placement.bucket_size} {
    for (const auto& [bucket, sources, has_masters] : applicants) {
      const WeightPlacement& where = bucket.trained ? placement.trained : placement.frozen;
      const bool wants_place = where.resident || (bucket.alone && where.tier == Tier::Device);
      // Weights in host memory would cross the link twice a step, though the device can round them from their masters.
      const bool from_masters = has_masters && where.tier == Tier::Host && !placement.update_on_host && !on_cpu();
      // One rank cannot make memory that the others map, but they all share the page cache.
      const bool in_files = bucket.alone && where.tier == Tier::Host && !sources.empty();
      resources_.largest_rounded = std::max(resources_.largest_rounded, from_masters ? bucket.shard.size() : 0);
      (bucket.trained ? trained_ : frozen_)
          .push_back({bucket,
                      {.resources = resources_,
                       .purpose = bucket.trained ? offload::Purpose::TrainedWeights : offload::Purpose::FrozenWeights,
                       .format = bucket.format,
                       .shard = bucket.shard,
                       .tier = in_files ? Tier::Disk : where.tier,
                       .resident = wants_place && !bucket.format.is_encoded(), // A decoded copy would undo the saving.
                       .mirrored = where.mirrored,
                       .from_masters = from_masters,
                       .page_cached = in_files,
                       .sources = sources}});
    }
  }

  /// Collective. Leaves in their files the frozen weights that `allowance` has no room for, and lets the ranks of a
  /// machine share one copy of the rest. Returns the bytes of the machine's memory that this takes.
  std::int64_t offload_frozen(std::optional<std::int64_t> allowance) {
    comm::World& world = rank_.world;
    if (frozen_.empty()) {
      return 0;
    }
    // Ranks that share homes must choose alike, so they agree on which buckets lack a file, and on the least room.
    std::vector<double> facts;
    for (const Pending& pending : frozen_) {
      facts.push_back(pending.request.sources.empty() ? 1 : 0);
    }
    const std::int64_t most = pages_of(frozen_) * world.local_size();
    facts.push_back(-static_cast<double>(allowance ? std::min(*allowance, most) : spare_host_memory()));
    rank_.sequencer.together("placing frozen weights", [&] { world.all_reduce(facts, comm::Combine::Max); });
    frozen_file_ = share_on_machine(pages_of(frozen_));
    if (!frozen_file_ && world.local_size() > 1 && world.local_rank() == 0) {
      std::cerr << "dt: this machine's ranks cannot share memory, so each keeps its own copy of frozen weights.\n";
    }
    const int copies = frozen_file_ ? 1 : world.local_size();

    auto room = static_cast<std::int64_t>(-facts.back()) / copies;
    std::vector<std::int64_t> sizes;
    for (std::size_t index = 0; index < frozen_.size(); ++index) {
      sizes.push_back(facts[index] > 0 ? 0 : frozen_[index].pages());
      room -= frozen_[index].pages() - sizes.back();
    }
    const std::vector<bool> keep = keep_evenly(sizes, room);
    std::int64_t offset = 0;
    for (std::size_t index = 0; index < frozen_.size(); ++index) {
      auto& [bucket, request] = frozen_[index];
      if (!keep[index]) {
        request.tier = Tier::Disk;
        continue;
      }
      if (frozen_file_) {
        request.shared = {&*frozen_file_, offset};
        bucket.owned = shard_of(bucket.format.numel(), world.local_rank(), world.local_size());
      }
      offset += frozen_[index].pages();
    }
    return offset * copies;
  }

  /// Collective. The CPU ranks of one machine map their shards side by side, so that each sees whole buckets.
  void join_trained_shards() {
    if (trained_.empty() || !rank_.device.backend().works_in_place || rank_.world.local_size() != rank_.world.size()) {
      return;
    }
    trained_file_ = share_on_machine(pages_of(trained_));
    std::int64_t offset = 0;
    for (Pending& pending : trained_) {
      if (trained_file_) {
        pending.request.shared = {&*trained_file_, std::exchange(offset, offset + pending.pages())};
      }
    }
  }

  void make_homes() const {
    for (const auto* kind : {&frozen_, &trained_}) {
      for (const auto& [bucket, request] : *kind) {
        bucket.home = bucket.trained && request.tier == Tier::Disk ? nullptr : offload::make_home(request);
      }
    }
  }

 private:
  struct Pending {
    Bucket& bucket;
    HomeRequest request;

    [[nodiscard]] std::int64_t pages() const { return Memory::whole_pages(bucket.format.bytes()); }
  };

  [[nodiscard]] bool on_cpu() const { return rank_.device.id().is_cpu(); }

  [[nodiscard]] static std::int64_t pages_of(const std::vector<Pending>& all) {
    std::int64_t bytes = 0;
    for (const Pending& pending : all) {
      bytes += pending.pages();
    }
    return bytes;
  }

  // A quarter of the budget is left for what the ledger does not see, and for models that are still to come.
  [[nodiscard]] std::int64_t spare_host_memory() const {
    const std::int64_t budget = rank_.memory.host_budget();
    const bool has_cuda = rank_.device.id().is_cuda() && rank_.device.backend().budget > offload::kLargestToyGpu;
    std::int64_t spare =
        budget - std::max(budget / 4, has_cuda ? kLeastUnseenWithCuda : 0) - rank_.memory.ledger().total(Tier::Host);
    for (const Pending& pending : trained_) {
      spare -= pending.bucket.shard.size() * kMostTrainedBytes;
    }
    return spare * rank_.world.local_size();
  }

  [[nodiscard]] std::optional<SharedFile> share_on_machine(std::int64_t bytes) const {
    std::optional<SharedFile> file;
    rank_.sequencer.together("sharing weights", [&] { file = comm::share_on_machine(rank_.world, bytes); });
    return rank_.world.local_size() > 1 ? std::move(file) : std::nullopt;
  }

  RankContext rank_;
  offload::HomeResources resources_;
  std::vector<Pending> frozen_;
  std::vector<Pending> trained_;
  std::optional<SharedFile> frozen_file_;
  std::optional<SharedFile> trained_file_;
};

} // namespace

std::int64_t bucket_size_for(std::int64_t device_budget) {
  const auto share = std::bit_floor(static_cast<std::uint64_t>(device_budget / kBucketsOnSmallGpu));
  return std::clamp(static_cast<std::int64_t>(share), kLeastBucketSize, kBucketSize);
}

Config resolve_placement(Config config) {
  config.zero_stage = config.zero_stage.value_or(3);
  config.bucket_size = config.bucket_size.value_or(config.device == DeviceKind::Cpu ? kCpuBucketSize : kBucketSize);
  for (Offload* offload : {&config.offload_optimizer_device, &config.offload_param_device}) {
    if (*offload == Offload::Auto) {
      *offload = Offload::Cpu;
    }
  }
  if (config.offload_activation_device == Offload::Auto) {
    config.offload_activation_device = Offload::None;
  }
  return config;
}

Placement placement_for(const Config& resolved, int ranks, int local_ranks) {
  const int stage = ranks > 1 ? resolved.zero_stage.value_or(0) : 0; // One rank has nothing to share out.
  const bool weights_offloaded = resolved.offload_param_device != Offload::None;
  const bool state_offloaded = resolved.offload_optimizer_device != Offload::None;
  const bool accumulate_locally =
      ranks > 1 && stage < 2 && !state_offloaded && resolved.gradient_accumulation_steps > 1;
  // The CPU has only one memory, in which the host's update is the faster and the smaller.
  const bool cpu_updates = resolved.device == DeviceKind::Cpu && !accumulate_locally;
  const bool update_on_host = state_offloaded || cpu_updates;
  const bool weights_on_disk = resolved.offload_param_device == Offload::Nvme;
  const bool state_on_disk = resolved.offload_optimizer_device == Offload::Nvme;
  if ((weights_on_disk || state_on_disk) && resolved.nvme_path.empty()) {
    throw InputError("offloading to nvme needs a folder. Pass --nvme_path, on a fast local disk, or offload to cpu.");
  }
  if (weights_on_disk && !state_offloaded) {
    throw InputError(
        "weights on a disk are updated on the host. With --offload_param_device nvme, pass --offload_optimizer_device "
        "cpu or nvme.");
  }
  if (resolved.device_update_share > 0 &&
      (resolved.device == DeviceKind::Cpu || resolved.offload_optimizer_device != Offload::Cpu || weights_on_disk)) {
    throw InputError(
        "--device_update_share is for a GPU whose optimizer state is in host memory. Leave it out, or train on a GPU "
        "with --offload_optimizer_device cpu and no weights on nvme.");
  }
  if (resolved.update_in_backward && ranks > 1) {
    throw InputError("--update_in_backward works on one rank. Leave it out: several ranks share the gradients out.");
  }
  const bool resident = !weights_offloaded && stage < 3;
  const Tier trained_tier = weights_offloaded || update_on_host ? Tier::Host : Tier::Device;
  return {// Offloaded frozen weights exist once for each machine, and so need no all-gather.
          .frozen = {.sharded = stage == 3 && !weights_offloaded,
                     .tier = weights_offloaded ? Tier::Host : Tier::Device,
                     .resident = resident},
          .trained = {.sharded = stage >= 1,
                      .tier = weights_on_disk ? Tier::Disk : trained_tier,
                      .resident = resident,
                      .mirrored = update_on_host && !weights_offloaded && !resident && !cpu_updates},
          .update_on_host = update_on_host,
          .accumulate_locally = accumulate_locally,
          .bucket_size = resolved.bucket_size.value_or(kBucketSize),
          .device_update_share = resolved.device_update_share.value_or(0),
          .gradient_queue = resolved.gradient_queue.value_or(0) / local_ranks,
          .update_in_backward = resolved.update_in_backward,
          .frozen_host_memory = weights_on_disk ? resolved.frozen_host_memory.value_or(0) : resolved.frozen_host_memory,
          .uses_disk = weights_on_disk || state_on_disk,
          .state_host_memory =
              state_on_disk ? resolved.optimizer_host_memory.value_or(0) : std::numeric_limits<std::int64_t>::max(),
          .nvme_path = resolved.nvme_path};
}

std::int64_t give_homes(const RankContext& rank, const Placement& placement, std::span<const Applicant> applicants,
                        std::int64_t frozen_before) {
  Placer placer(rank, placement, applicants);
  std::int64_t frozen_on_host = 0;
  if (placement.frozen.tier == Tier::Host && !applicants.empty() && !applicants.front().bucket.alone) {
    const auto& allowance = placement.frozen_host_memory;
    frozen_on_host = placer.offload_frozen(allowance ? std::optional(*allowance - frozen_before) : std::nullopt);
  }
  if (placement.trained.tier == Tier::Host && placement.trained.sharded) {
    placer.join_trained_shards();
  }
  placer.make_homes();
  return frozen_on_host;
}

std::vector<bool> keep_evenly(std::span<const std::int64_t> sizes, std::int64_t room) {
  double total = 0;
  for (const std::int64_t size : sizes) {
    total += static_cast<double>(size);
  }
  std::vector<bool> keep;
  std::int64_t seen = 0;
  std::int64_t kept = 0;
  for (const std::int64_t size : sizes) {
    seen += size;
    const std::int64_t midway = kept + (size / 2);
    const bool due = static_cast<double>(midway) * total <= static_cast<double>(room) * static_cast<double>(seen);
    keep.push_back(size == 0 || (due && kept + size <= room));
    kept += keep.back() ? size : 0;
  }
  return keep;
}

} // namespace dt::partition
