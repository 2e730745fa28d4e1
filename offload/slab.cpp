#include "offload/slab.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace dt::offload {

Slab::Slab(at::Tensor bytes, const Fence& fresh) : bytes_(std::move(bytes)), guards_{{0, size(), fresh}} {}

std::optional<Slab::Window> Slab::best_window(std::int64_t size, const NeededIn& needed_in) const {
  std::optional<Window> best;
  // A window starts at 0 or at a tenant's end: any other could slide left without gaining a tenant.
  std::int64_t offset = 0;
  for (auto first = taken_.begin(); offset + size <= this->size(); ++first) {
    Window window{offset, {}, std::numeric_limits<std::int64_t>::max()};
    bool possible = true;
    for (auto it = first; possible && it != taken_.end() && it->first < offset + size; ++it) {
      const auto when = needed_in(it->second.tenant);
      possible = when.has_value();
      window.needed_in = std::min(window.needed_in, when.value_or(0));
      window.tenants.push_back(it->second.tenant);
    }
    if (possible && (!best || window.needed_in > best->needed_in)) {
      best = std::move(window);
    }
    if (first == taken_.end()) {
      break;
    }
    offset = first->second.end;
  }
  return best;
}

Fences Slab::take(int tenant, std::int64_t offset, std::int64_t size) {
  const std::int64_t end = offset + size;
  taken_.emplace(offset, Taken{end, tenant});
  Fences fences;
  std::vector<Guard> remaining;
  for (const Guard& guard : guards_) {
    // A tenant that never arrives gives these back, so one that came twice would double each time.
    if (guard.begin < end && offset < guard.end && std::ranges::count(fences, guard.fence) == 0) {
      fences.push_back(guard.fence);
    }
    if (guard.begin < offset) {
      remaining.push_back({guard.begin, std::min(guard.end, offset), guard.fence});
    }
    if (end < guard.end) {
      remaining.push_back({std::max(guard.begin, end), guard.end, guard.fence});
    }
  }
  guards_ = std::move(remaining);
  return fences;
}

void Slab::give_back(std::int64_t offset, const Fences& last_uses) {
  for (const Fence& fence : last_uses) {
    guards_.push_back({offset, taken_.at(offset).end, fence});
  }
  taken_.erase(offset);
}

} // namespace dt::offload
