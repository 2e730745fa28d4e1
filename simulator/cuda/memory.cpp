#include "simulator/cuda/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>

#include "simulator/cuda/capacity.h"
#include "simulator/cuda/cards.h"
#include "simulator/cuda/log.h"
#include "simulator/cuda/settings.h"

namespace dt::stand_in {
namespace {

using Address = std::uintptr_t;
using Ranges = std::map<Address, Range>;

/// See Note [Values].
constexpr std::size_t kMostValueBytes = 128 * kMiB;

struct Space {
  std::recursive_mutex mutex;
  Ranges device;
  Ranges pinned;
  std::size_t pinned_bytes = 0;
  std::atomic<std::size_t> device_bytes = 0;
  /// Runs of bytes that do not overlap, by their start.
  std::map<Address, std::vector<std::byte>> values;
  std::size_t value_bytes = 0;
};

Space& space() {
  static auto* const only = new Space; // Libraries free memory from their own destructors.
  return *only;
}

Address address_of(const void* pointer) {
  return reinterpret_cast<Address>(pointer);
}

const Ranges::value_type* range_around(const Ranges& ranges, Address address) {
  const auto after = ranges.upper_bound(address);
  const auto* before = after != ranges.begin() ? &*std::prev(after) : nullptr;
  return before != nullptr && address < before->first + before->second.bytes ? before : nullptr;
}

std::optional<Range> remove_range(Ranges& ranges, const void* start) {
  const auto node = ranges.extract(address_of(start));
  return node ? std::optional(node.mapped()) : std::nullopt;
}

/// The first run of values that ends after `address`.
auto first_run_after(Address address) {
  auto run = space().values.upper_bound(address);
  return run != space().values.begin() && std::prev(run)->first + std::prev(run)->second.size() > address
             ? std::prev(run)
             : run;
}

/// Checks and counts the host's side of a copy over the link. Returns whether it is pinned, or nothing if it is wrong.
std::optional<bool> cross_link(const void* host, std::size_t bytes, Count direction) {
  const std::scoped_lock lock(space().mutex);
  const auto* range = range_around(space().pinned, address_of(host));
  if (range != nullptr && address_of(host) + bytes > range->first + range->second.bytes) {
    return std::nullopt;
  }
  count(direction, bytes);
  count(Count::PageableBytes, range == nullptr ? bytes : 0);
  return range != nullptr;
}

} // namespace

void* reserve_addresses(std::size_t bytes) {
  const std::size_t size = whole_granules(bytes);
  const int access = holds_values(1) ? PROT_READ | PROT_WRITE : PROT_NONE;
  void* start = ::mmap(nullptr, size + kGranule, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    return nullptr;
  }
  const std::size_t slack = whole_granules(address_of(start)) - address_of(start);
  std::byte* aligned = static_cast<std::byte*>(start) + slack;
  ::munmap(start, slack);
  ::munmap(aligned + size, kGranule - slack);
  return aligned;
}

void free_addresses(void* start, std::size_t bytes) {
  ::munmap(start, whole_granules(bytes));
}

bool commit(int device, std::size_t bytes) {
  if (!take_from_card(visible_cards().at(device), bytes)) {
    count(Count::FailedAllocations);
    return false;
  }
  count_peak(Count::PeakDeviceBytes, space().device_bytes += bytes);
  return true;
}

void release(int device, std::size_t bytes) {
  give_back_to_card(visible_cards().at(device), bytes);
  space().device_bytes -= bytes;
}

std::size_t committed_bytes() {
  return space().device_bytes;
}

void map_range(const void* start, Range range) {
  const std::scoped_lock lock(space().mutex);
  space().device[address_of(start)] = range;
}

std::optional<Range> unmap_range(const void* start) {
  const std::scoped_lock lock(space().mutex);
  const auto range = remove_range(space().device, start);
  if (range && holds_values(1)) {
    ::madvise(const_cast<void*>(start), range->bytes, MADV_DONTNEED);
  } else {
    write_values(start, range.value_or(Range{}).bytes, std::nullopt);
  }
  return range;
}

bool on_device(const void* start, std::size_t bytes) {
  const std::scoped_lock lock(space().mutex);
  for (Address next = address_of(start); next < address_of(start) + bytes;) {
    const auto* range = range_around(space().device, next);
    if (range == nullptr) {
      return false;
    }
    next = range->first + range->second.bytes;
  }
  return true;
}

cudaError_t pin(const char* call, const void* start, std::size_t bytes) {
  if (start == nullptr || bytes == 0) {
    return refuse(cudaErrorInvalidValue, call, "the range is empty");
  }
  const std::scoped_lock lock(space().mutex);
  Ranges& pinned = space().pinned;
  const auto next = pinned.lower_bound(address_of(start));
  if (range_around(pinned, address_of(start)) != nullptr ||
      (next != pinned.end() && next->first < address_of(start) + bytes)) {
    return refuse(cudaErrorHostMemoryAlreadyRegistered, call, "part of the range is pinned already");
  }
  if (space().pinned_bytes + bytes > settings().pinned_bytes) {
    count(Count::FailedPins);
    return fail(cudaErrorMemoryAllocation);
  }
  pinned[address_of(start)] = {bytes, current_device()};
  count_peak(Count::PeakPinnedBytes, space().pinned_bytes += bytes);
  return cudaSuccess;
}

std::optional<Range> unpin(const void* start) {
  const std::scoped_lock lock(space().mutex);
  const auto range = remove_range(space().pinned, start);
  space().pinned_bytes -= range.value_or(Range{}).bytes;
  return range;
}

cudaPointerAttributes attributes_of(const void* pointer) {
  const std::scoped_lock lock(space().mutex);
  void* same = const_cast<void*>(pointer);
  if (const auto* range = range_around(space().device, address_of(pointer))) {
    return {.type = cudaMemoryTypeDevice, .device = range->second.device, .devicePointer = same};
  }
  if (const auto* range = range_around(space().pinned, address_of(pointer))) {
    return {.type = cudaMemoryTypeHost, .device = range->second.device, .devicePointer = same, .hostPointer = same};
  }
  return {.type = cudaMemoryTypeUnregistered};
}

cudaError_t copy(const char* call, void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) {
  if (const cudaError_t error = enter_context(call); error != cudaSuccess || bytes == 0) {
    return error;
  }
  const auto named = [&](const void* side, cudaMemcpyKind crossing) {
    return kind == cudaMemcpyDefault ? on_device(side) : kind == crossing || kind == cudaMemcpyDeviceToDevice;
  };
  const bool to_device = named(to, cudaMemcpyHostToDevice);
  const bool from_device = named(from, cudaMemcpyDeviceToHost);
  if (to == nullptr || from == nullptr || to_device != on_device(to, bytes) || from_device != on_device(from, bytes)) {
    return refuse(cudaErrorInvalidValue, call, "one side is not in the kind of memory that the copy names");
  }
  std::optional<bool> pinned = false;
  if (to_device != from_device) {
    pinned = cross_link(to_device ? from : to, bytes, to_device ? Count::UploadedBytes : Count::DownloadedBytes);
  }
  if (!pinned) {
    return refuse(cudaErrorInvalidValue, call, "the copy runs past the end of a pinned range");
  }

  const auto* source = static_cast<const std::byte*>(from);
  if (holds_values(bytes) || (!to_device && !from_device)) {
    std::memmove(to, from, bytes);
  } else if (holds_values(1)) { // Pinned memory is left untouched, where it is zeros already and costs nothing.
    std::memset(to, 0, to_device || *pinned ? 0 : bytes);
  } else if (to_device && from_device) {
    write_values(to, bytes, read_values(from, bytes));
  } else if (to_device) {
    const bool kept = !*pinned && bytes <= kMostValueBytes;
    write_values(to, bytes, kept ? Values(std::in_place, source, source + bytes) : std::nullopt);
  } else if (const Values values = read_values(from, bytes)) {
    std::memcpy(to, values->data(), bytes);
  } else {
    std::memset(to, 0, bytes);
  }
  return cudaSuccess;
}

bool holds_values(std::size_t bytes) {
  return bytes > 0 && bytes <= settings().value_bytes;
}

bool holds_all_values() {
  return holds_values(settings().memory_bytes);
}

Values read_values(const void* start, std::size_t bytes) {
  if (const auto* first = static_cast<const std::byte*>(start); holds_values(bytes)) {
    return std::vector(first, first + bytes);
  }
  const std::scoped_lock lock(space().mutex);
  const Address begin = address_of(start);
  Values found;
  for (auto run = first_run_after(begin); run != space().values.end() && run->first < begin + bytes; ++run) {
    if (!found) {
      found.emplace(bytes);
    }
    const Address first = std::max(run->first, begin);
    const Address end = std::min(run->first + run->second.size(), begin + bytes);
    std::memcpy(found->data() + (first - begin), run->second.data() + (first - run->first), end - first);
  }
  return found;
}

void write_values(const void* start, std::size_t bytes, Values values) {
  if (holds_values(bytes)) {
    std::ranges::copy(values.value_or(std::vector<std::byte>(bytes)),
                      static_cast<std::byte*>(const_cast<void*>(start)));
    return;
  }
  const std::scoped_lock lock(space().mutex);
  auto& runs = space().values;
  const Address begin = address_of(start);
  const Address end = begin + bytes;
  for (auto run = first_run_after(begin); run != runs.end() && run->first < end;) {
    auto& [first, kept] = *run;
    if (first + kept.size() > end) {
      runs[end].assign(kept.begin() + static_cast<std::ptrdiff_t>(end - first), kept.end());
    }
    kept.resize(begin - std::min(first, begin));
    run = kept.empty() ? runs.erase(run) : std::next(run);
  }
  if (values && (space().value_bytes += bytes) > 4 * kMostValueBytes) {
    forget_values();
  }
  if (values && bytes > 0) {
    runs[begin] = std::move(*values);
  }
}

void forget_values() {
  const std::scoped_lock lock(space().mutex);
  space().values.clear();
  space().value_bytes = 0;
}

} // namespace dt::stand_in
