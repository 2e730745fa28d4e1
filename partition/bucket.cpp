#include "partition/bucket.h"

#include <ATen/ops/empty.h>

namespace dt::partition {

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

at::Tensor Bucket::read(Range range, int field) const {
  const Gate::Change change = gate.pass();
  if (trained) { // A state on the device waits there for its own update.
    return field == kValuesField ? masters->read(range) : masters->read_field(field, range);
  }
  change.done.await();
  at::Tensor values = at::empty({range.size()}, format.dtype());
  home->read(range.within(shard), values);
  return values;
}

void Bucket::write(std::size_t parameter, const at::Tensor& values, std::int64_t first) {
  const auto change = gate.close();
  format.encode(parameter, first, values, [&](std::int64_t offset, const at::Tensor& stored) {
    const Range range = owned.intersect({offset, offset + stored.numel()});
    if (range.empty()) {
      return;
    }
    const at::Tensor own = stored.narrow(0, range.begin - offset, range.size());
    if (trained) {
      masters->write(range, own.to(at::kFloat).contiguous());
    } else {
      home->write(range.within(shard), own);
    }
  });
}

} // namespace dt::partition
