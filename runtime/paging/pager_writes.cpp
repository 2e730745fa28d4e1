// The pager's part in writes to weights; see Note [Writes]. It is slow and plain: it serves initialisation, the
// resetting of rows, the swapping in of averaged weights and optimizers that dt has no rule for.

#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>

#include "runtime/paging/pager.h"

namespace dt::runtime {

class Pager::WeightSlot final : public Slot {
 public:
  WeightSlot(Pager& pager, Bucket& bucket, std::size_t parameter)
      : Slot({bucket.id, static_cast<std::int64_t>(parameter), partition::kValuesField},
             bucket.parameters[parameter].range.size(), bucket.dtype),
        pager_(pager),
        bucket_(bucket),
        parameter_(parameter) {}

  [[nodiscard]] at::Tensor load() override {
    const at::Tensor values = pager_.fetcher_.values(bucket_, parameter_);
    return values.scalar_type() == dtype ? values : offload::rounded_masters(values, dtype);
  }

  void prepare_store() override { pager_.evict(bucket_); }
  void store(const at::Tensor& values) override { pager_.store(bucket_, parameter_, values); }
  /// The storage learns where the bucket is when that next arrives.
  void after_copy() override { pager_.evict(bucket_); }

 private:
  Pager& pager_;
  Bucket& bucket_;
  std::size_t parameter_;
};

at::Tensor with_masters(const at::Tensor& weights, const at::Tensor& masters, at::ScalarType dtype) {
  const at::Tensor wide = weights.to(at::kFloat);
  return at::where(offload::rounded_masters(masters, dtype).eq(wide), masters, wide);
}

void Pager::attach(Bucket& bucket, std::size_t parameter, bool guard_address) {
  Parameter& attached = bucket.parameters[parameter];
  const auto storage = PagedStorage::install(attached.tensor, bucket.dtype, rank_.device.id());
  storage->attach(*this, bucket, parameter, guard_address);
  storage->slot = std::make_shared<WeightSlot>(*this, bucket, parameter);
  if (!bucket.alone) {
    writes_.enlist(storage->slot);
  }
  attached.storage = c10::Storage(storage);
}

void Pager::before_write(Bucket& bucket, std::size_t parameter) {
  bucket.await_saved(); // The operator may write straight into the home.
  if (bucket.trained) {
    const Parameter& written = bucket.parameters.at(parameter);
    at::Tensor masters;
    rank_.memory.access([&] { masters = bucket.read(written.range); });
    const std::scoped_lock lock(mutex_);
    masters_before_write_[&written] = std::move(masters);
  }
}

void Pager::write_back(Bucket& bucket, std::size_t parameter) {
  const Parameter& written = bucket.parameters.at(parameter);
  std::unique_lock lock(mutex_);
  Residence& residence = residences_.at(bucket.id);
  const at::Tensor weights = residence.whole.narrow(0, written.range.begin, written.range.size());
  if (bucket.alone && bucket.home->tier() == offload::Tier::Host && !rank_.device.id().is_cpu()) {
    // An average of weights is written in every step, so the host does not wait for this, and the copy stays.
    const PlainTensors plain;
    const auto change = bucket.gate.close();
    bucket.home->memory().narrow(0, written.range.begin, written.range.size()).copy_(weights, /*non_blocking=*/true);
    change->done = offload::Fence(rank_.device.current());
    return;
  }
  residence.written = true;
  const auto kept = masters_before_write_.extract(&written);
  lock.unlock();
  store(bucket, parameter, weights, kept ? kept.mapped() : at::Tensor());
}

void Pager::store(Bucket& bucket, std::size_t parameter, const at::Tensor& weights, const at::Tensor& masters) const {
  const c10::NoGradGuard no_grad;
  bucket.await_saved();
  static_cast<void>(bucket.gate.pass());
  ++storage_of(bucket.parameters[parameter]).writes;
  if (auto copy = bucket.home->writable_copy()) {
    bucket.home = std::move(copy);
  }
  rank_.memory.access([&] {
    // The download waits for the operator, which followed every transfer and update that used the home.
    const at::Tensor values =
        weights.cpu().to(bucket.trained ? at::kFloat : bucket.dtype, /*non_blocking=*/false, /*copy=*/true);
    const Range range = bucket.parameters[parameter].range;
    const Range own = range.intersect(bucket.owned);
    if (bucket.trained && bucket.dtype != at::kFloat && !own.empty()) {
      const at::Tensor part = values.narrow(0, own.begin - range.begin, own.size());
      part.copy_(with_masters(part, masters.defined() ? masters : bucket.read(own), bucket.dtype));
    }
    bucket.write(parameter, values);
  });
}

} // namespace dt::runtime
