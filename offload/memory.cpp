#include "offload/memory.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <utility>

#include "offload/shortage.h"

namespace dt::offload {
namespace {

std::int64_t bytes_of(std::int64_t numel, at::ScalarType dtype) {
  return numel * static_cast<std::int64_t>(c10::elementSize(dtype));
}

/// A tensor over `data` that keeps `owned` until its storage dies.
template <typename Owned>
at::Tensor wrap(void* data, std::int64_t numel, at::ScalarType dtype, c10::Device device, Owned owned) {
  return at::for_blob(data, {numel})
      .deleter([keep = std::move(owned)](void*) {})
      .options(at::TensorOptions(device).dtype(dtype))
      .target_device(device)
      .make_tensor();
}

} // namespace

Memory::Memory(const Device& device, MemoryOptions options) : device_(device), options_(std::move(options)) {}

at::Tensor Memory::on_device(Purpose purpose, std::int64_t numel, at::ScalarType dtype) {
  const c10::InferenceMode ordinary_tensors(false);
  const std::int64_t bytes = bytes_of(numel, dtype);
  const auto& budget = device_.backend().budget;
  while (budget && !options_.overcommits && ledger_.total(Tier::Device) + bytes > *budget) {
    if (!relieve(0)) {
      refuse(Tier::Device, purpose, bytes);
    }
  }
  at::Tensor block;
  try {
    block = at::empty({numel}, at::TensorOptions(device_.id()).dtype(dtype));
  } catch (const c10::OutOfMemoryError&) {
    refuse(Tier::Device, purpose, bytes);
  }
  return wrap(block.data_ptr(), numel, dtype, device_.id(),
              std::pair(block, ledger_.add(Tier::Device, purpose, bytes)));
}

at::Tensor Memory::on_host(Purpose purpose, std::int64_t numel, at::ScalarType dtype, Pinned pinned) {
  return map(purpose, numel, dtype, pinned, {});
}

at::Tensor Memory::shared(Purpose purpose, std::int64_t numel, at::ScalarType dtype, Pinned pinned,
                          const SharedFile& file, std::int64_t offset, int sharers) {
  return map(purpose, numel, dtype, pinned, {file.descriptor(), offset, sharers});
}

std::int64_t Memory::whole_pages(std::int64_t bytes) {
  const std::int64_t page = sysconf(_SC_PAGESIZE);
  return std::max<std::int64_t>((bytes + page - 1) / page, 1) * page;
}

void Memory::pin(void* data, std::size_t bytes, Pinned pinned) {
  const auto try_to_pin = [&] {
    if (pinned == Pinned::No || (pinned == Pinned::IfRoom && pinning_refused_)) {
      return true;
    }
    const std::scoped_lock lock(pins_->mutex);
    return device_.backend().pin(data, bytes) && pins_->kinds.emplace(data, pinned).second;
  };
  if (try_to_pin() || pinning_refused_.exchange(true)) {
    return;
  }
  std::cerr << fmt::format(
      "dt: {}: the system refused to pin more host memory (WSL and `ulimit -l` limit it). Weights and gradients now "
      "pass through a few pinned buffers, which takes the host a copy more.\n",
      options_.who);
  device_.synchronize();
  {
    const std::scoped_lock lock(pins_->mutex);
    std::erase_if(pins_->kinds, [&](const auto& entry) {
      if (entry.second == Pinned::IfRoom) {
        device_.backend().unpin(entry.first);
      }
      return entry.second == Pinned::IfRoom;
    });
  }
  try_to_pin(); // If it fails again, copies still work, and only do not overlap.
}

// LibTorch's own pinned allocator rounds sizes up to a power of two and never returns them.
at::Tensor Memory::map(Purpose purpose, std::int64_t numel, at::ScalarType dtype, Pinned pinned, Mapping mapping) {
  const c10::InferenceMode ordinary_tensors(false);
  const std::int64_t bytes = whole_pages(bytes_of(numel, dtype));
  const std::int64_t own_part = bytes / mapping.sharers;
  if (!options_.overcommits && ledger_.total(Tier::Host) + own_part > options_.host_budget) {
    refuse(Tier::Host, purpose, own_part);
  }
  const auto size = static_cast<std::size_t>(bytes);
  // The ledger holds memory to its budget, so the kernel need not reserve any.
  const int flags = (mapping.descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED) | MAP_NORESERVE;
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, mapping.descriptor, mapping.offset);
  if (data == MAP_FAILED) {
    refuse(Tier::Host, purpose, own_part);
  }
  madvise(data, size, MADV_DONTFORK); // A fork would copy pinned pages, or move them under the device.
  madvise(data, size, MADV_HUGEPAGE);

  pin(data, size, pinned);
  std::shared_ptr<void> pages(data, [size, pins = pins_, unpin = device_.backend().unpin](void* start) {
    if (const std::scoped_lock lock(pins->mutex); pins->kinds.erase(start) > 0) {
      unpin(start);
    }
    munmap(start, size);
  });
  return wrap(data, numel, dtype, c10::kCPU, std::pair(std::move(pages), ledger_.add(Tier::Host, purpose, own_part)));
}

std::string Memory::explain(Tier tier) const {
  const auto budget = tier == Tier::Host ? std::optional(options_.host_budget) : device_.backend().budget;
  return fmt::format("dt holds {}{} ({}). {}", format_bytes(ledger_.total(tier)),
                     budget ? fmt::format(" of this rank's {} budget", format_bytes(*budget)) : "",
                     ledger_.describe(tier), options_.remedy(tier, ledger_));
}

void Memory::refuse(Tier tier, Purpose purpose, std::int64_t bytes) {
  ++refusals_;
  C10_THROW_ERROR(
      OutOfMemoryError,
      fmt::format("{}: cannot allocate {} {} for {}: {}", options_.who, format_bytes(bytes),
                  tier == Tier::Host ? "of host memory" : "on " + device_.id().str(), name_of(purpose), explain(tier)));
}

at::Tensor view_as(const at::Tensor& bytes, std::int64_t numel, at::ScalarType dtype) {
  return bytes.narrow(0, 0, bytes_of(numel, dtype)).view(dtype);
}

} // namespace dt::offload
