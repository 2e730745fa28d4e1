#pragma once

#include <utility>

#include "offload/home.h"

namespace dt::offload {

/// A shard in pinned host memory or on the device.
class MemoryHome : public Home {
 public:
  MemoryHome(Tier tier, at::Tensor memory, at::Tensor place = {})
      : tier_(tier), memory_(std::move(memory)), place_(std::move(place)) {}

  void read(Range range, const at::Tensor& into) const override { into.copy_(part(range)); }
  void write(Range range, const at::Tensor& values) override { part(range).copy_(values); }

  [[nodiscard]] Tier tier() const override { return tier_; }
  [[nodiscard]] at::Tensor memory() const override { return memory_; }
  [[nodiscard]] at::Tensor place() const override { return place_; }

  void fetch(const at::Tensor& into, std::int64_t /*version*/) override {
    if (into.data_ptr() != memory_.data_ptr()) { // The shard may be a part of the bucket's own place.
      into.copy_(memory_, /*non_blocking=*/true);
    }
  }

 private:
  [[nodiscard]] at::Tensor part(Range range) const { return memory_.narrow(0, range.begin, range.size()); }

  Tier tier_;
  at::Tensor memory_;
  at::Tensor place_;
};

} // namespace dt::offload
