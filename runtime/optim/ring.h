#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "offload/range.h"

namespace dt::runtime {

/// Memory whose parts are used in turn, whatever their sizes. A Guard tells when the last use of a part has ended.
template <typename Guard>
class Ring {
 public:
  struct Part {
    at::Tensor bytes;
    /// A write to the part must wait for these.
    std::vector<Guard> guards;
  };

  explicit Ring(at::Tensor bytes) : bytes_(std::move(bytes)) {}

  [[nodiscard]] std::int64_t size() const { return bytes_.numel(); }

  /// Each call is followed by release(), before the next.
  [[nodiscard]] Part take(std::int64_t bytes) {
    const std::int64_t begin = taken_.end + bytes <= size() ? taken_.end : 0;
    taken_ = {begin, begin + bytes};
    Part part{bytes_.narrow(0, begin, bytes)};
    auto use = uses_.upper_bound(begin);
    for (; use != uses_.end() && use->first <= taken_.end; use = uses_.erase(use)) {
      part.guards.push_back(std::move(use->second.guard));
    }
    if (use != uses_.end() && use->second.begin < taken_.end) { // The rest of that use still needs its guard.
      part.guards.push_back(use->second.guard);
      use->second.begin = taken_.end;
    }
    return part;
  }

  void release(Guard guard) { uses_[taken_.end] = {taken_.begin, std::move(guard)}; }

 private:
  struct Use {
    std::int64_t begin = 0;
    Guard guard;
  };

  at::Tensor bytes_;
  offload::Range taken_;
  /// Uses are keyed by their ends.
  std::map<std::int64_t, Use> uses_;
};

} // namespace dt::runtime
