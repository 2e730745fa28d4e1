#include "runtime/bucket.h"

#include <ATen/ops/bitwise_or.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "runtime/paging/packing.h"

namespace dt::runtime {

std::shared_ptr<Gate::Change> Gate::close() {
  const std::scoped_lock lock(mutex_);
  TORCH_INTERNAL_ASSERT(open_, "two changes to one bucket overlap");
  open_ = false;
  ++version_;
  return {new Change, [this](Change* change) {
            const std::unique_ptr<Change> owned(change);
            const std::scoped_lock relock(mutex_);
            last_ = *owned;
            open_ = true;
            opened_.notify_all();
          }};
}

bool Gate::is_open(double now) const {
  const std::scoped_lock lock(mutex_);
  return open_ && last_.done_at <= now;
}

Gate::Change Gate::pass() const {
  std::unique_lock lock(mutex_);
  opened_.wait(lock, [&] { return open_; });
  return last_;
}

std::int64_t Gate::version() const {
  const std::scoped_lock lock(mutex_);
  return version_;
}

at::Tensor Bucket::read(Range range) const {
  static_cast<void>(gate.pass()); // A state on the device waits there for its own update.
  if (masters != nullptr) {
    return masters->read(range);
  }
  if (backing) {
    at::Tensor values = at::empty({range.size()}, dtype);
    backing->read(range, values);
    return values;
  }
  return part(original(), range).to(at::kCPU, dtype, /*non_blocking=*/false, /*copy=*/true);
}

void Bucket::write(const Parameter& parameter, const at::Tensor& values, std::int64_t first) {
  const auto change = gate.close();
  pack(*this, parameter, first, values, [&](Range whole, const at::Tensor& packed) {
    const Range range = whole.intersect(owned);
    if (range.empty()) {
      return;
    }
    const at::Tensor own = packed.narrow(0, range.begin - whole.begin, range.size());
    if (masters != nullptr) {
      masters->write(range, own.to(at::kFloat).contiguous());
    } else {
      part(original(), range).copy_(own);
    }
  });
}

void round_masters(const at::Tensor& weights, const at::Tensor& masters, const at::Tensor& scratch) {
  if (weights.scalar_type() != at::kBFloat16) {
    weights.copy_(masters);
    return;
  }
  // Setting the lowest bit moves a tie just past the midpoint and nothing else across it, so that LibTorch's rounding
  // to nearest even becomes rounding with ties away from zero.
  at::Tensor bits = scratch.view(at::kInt);
  at::bitwise_or_out(bits, masters.view(at::kInt), 1);
  weights.copy_(scratch);
}

at::Tensor rounded_masters(const at::Tensor& masters, at::ScalarType dtype) {
  at::Tensor weights = at::empty_like(masters, dtype);
  round_masters(weights, masters, at::empty_like(masters));
  return weights;
}

} // namespace dt::runtime
