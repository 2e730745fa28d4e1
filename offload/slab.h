#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "offload/device.h"

namespace dt::offload {

/// One block of device memory, handed out in ranges. LibTorch's allocator keeps a pool for each stream, so memory that
/// passes between streams is managed here instead, with fences.
class Slab {
 public:
  /// Where a range could go, and who would have to leave.
  struct Window {
    std::int64_t offset = 0;
    std::vector<int> tenants;
    /// When the first of them is needed again.
    std::int64_t needed_in = 0;
  };
  /// A write to these bytes must wait for the fence.
  struct Guard {
    std::int64_t begin;
    std::int64_t end;
    Fence fence;
  };
  /// How soon a tenant is needed again; nothing if it cannot leave.
  using NeededIn = std::function<std::optional<std::int64_t>(int tenant)>;

  /// `fresh` is the point after which the block's earlier owner no longer uses it.
  Slab(at::Tensor bytes, const Fence& fresh);
  /// The earlier owner lets go of each range at a point of its own.
  Slab(at::Tensor bytes, std::vector<Guard> fresh) : bytes_(std::move(bytes)), guards_(std::move(fresh)) {}

  [[nodiscard]] std::int64_t size() const { return bytes_.numel(); }
  [[nodiscard]] at::Tensor bytes(std::int64_t offset, std::int64_t size) const {
    return bytes_.narrow(0, offset, size);
  }

  /// The window of this size whose tenants are needed latest.
  [[nodiscard]] std::optional<Window> best_window(std::int64_t size, const NeededIn& needed_in) const;
  /// Takes a free range, and returns what a write to it must wait for.
  [[nodiscard]] Fences take(int tenant, std::int64_t offset, std::int64_t size);
  /// Frees the range at `offset`, which stays in use until `last_uses` have passed.
  void give_back(std::int64_t offset, const Fences& last_uses);
  /// Returns what a write to the whole block must wait for, once it has no tenant.
  [[nodiscard]] Fences vacate() { return take(-1, 0, size()); }

 private:
  struct Taken {
    std::int64_t end;
    int tenant;
  };

  at::Tensor bytes_;
  std::map<std::int64_t, Taken> taken_;
  std::vector<Guard> guards_;
};

} // namespace dt::offload
