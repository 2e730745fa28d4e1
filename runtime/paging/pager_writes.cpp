// The pager's handling of operators that write to a parameter. It is slow and plain: it serves initialisation, the
// resetting of rows and the swapping in of averaged weights, not the steady step.
//
// Note [Writes]
// Where a bucket is one rank's business, a write goes home at once. Otherwise the other ranks may be reading the home,
// or may never make the same write. The writer then gets a copy of the parameter for itself, which stands in for the
// bucket until the ranks next meet and settle what was written.

#include <ATen/ops/empty.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>

#include "runtime/paging/pager.h"

namespace dt::runtime {
namespace {

bool has_copy(const Parameter& parameter) {
  return storage_of(parameter).stands_for().defined();
}

} // namespace

at::Tensor with_masters(const at::Tensor& weights, const at::Tensor& masters, at::ScalarType dtype) {
  const at::Tensor wide = weights.to(at::kFloat);
  return at::where(offload::rounded_masters(masters, dtype).eq(wide), masters, wide);
}

void Pager::before_write(Bucket& bucket, std::size_t parameter) {
  const Parameter& written = bucket.parameters.at(parameter);
  if (bucket.alone || rank_.world.size() == 1) {
    bucket.await_saved(); // The operator may write straight into the home.
    if (bucket.trained) {
      at::Tensor masters;
      rank_.memory.access([&] { masters = bucket.read(written.range); });
      const std::scoped_lock lock(mutex_);
      masters_before_write_[&written] = std::move(masters);
    }
  } else if (!has_copy(written)) {
    const c10::NoGradGuard no_grad;
    const at::Tensor copy =
        rank_.memory.on_host(Purpose::WrittenWeights, written.range.size(), bucket.dtype, offload::Pinned::No);
    storage_of(written).hold();
    const auto let_go = c10::make_scope_exit([&] { storage_of(written).let_go(); });
    copy.copy_(on_device(bucket, written));
    storage_of(written).stand_for(copy, bucket.dtype);
    unsettled_ = true;
  }
}

at::Tensor Pager::on_device(const Bucket& bucket, const Parameter& parameter) {
  const std::scoped_lock lock(mutex_);
  return residences_.at(bucket.id).whole.narrow(0, parameter.range.begin, parameter.range.size());
}

void Pager::write_back(Bucket& bucket, std::size_t parameter) {
  const Parameter& written = bucket.parameters.at(parameter);
  const at::Tensor weights = on_device(bucket, written);
  at::Tensor masters;
  {
    const std::scoped_lock lock(mutex_);
    residences_.at(bucket.id).written = true;
    if (auto kept = masters_before_write_.extract(&written)) {
      masters = std::move(kept.mapped());
    }
  }
  store(bucket, parameter, weights, masters);
}

void Pager::store(Bucket& bucket, std::size_t parameter, const at::Tensor& weights, const at::Tensor& masters) const {
  const c10::NoGradGuard no_grad;
  bucket.await_saved();
  static_cast<void>(bucket.gate.pass());
  if (auto copy = bucket.home->writable_copy()) {
    bucket.home = std::move(copy);
  }
  rank_.memory.access([&] {
    // The download waits for the operator, which followed every transfer and update that used the home.
    const at::Tensor values =
        weights.cpu().to(bucket.trained ? at::kFloat : bucket.dtype, /*non_blocking=*/false, /*copy=*/true);
    const Range range = bucket.parameters[parameter].range;
    if (const Range own = range.intersect(bucket.owned); bucket.trained && !own.empty()) {
      const at::Tensor part = values.narrow(0, own.begin - range.begin, own.size());
      part.copy_(with_masters(part, masters.defined() ? masters : bucket.read(own), bucket.dtype));
    }
    bucket.write(parameter, values);
  });
}

void Pager::settle_writes(const char* occasion, bool holds_back) {
  comm::World& world = rank_.world;
  if (world.size() == 1) {
    return;
  }
  const auto offers = [&](const Parameter& parameter) { return !holds_back && has_copy(parameter); };
  std::array<double, 1> any{!holds_back && unsettled_.exchange(false) ? 1.0 : 0.0};
  rank_.sequencer.together(occasion, [&] { world.all_reduce(any, comm::Combine::Max); });
  if (any[0] == 0) {
    return;
  }

  std::vector<std::pair<Bucket*, const Parameter*>> parameters;
  // For each parameter, the first rank that wrote it, counted from the end, and whether any rank did not.
  std::vector<double> facts;
  for (const auto& [id, residence] : residences_) {
    for (const Parameter& parameter : residence.bucket->parameters) {
      if (!residence.bucket->alone) {
        parameters.emplace_back(residence.bucket, &parameter);
        facts.push_back(offers(parameter) ? world.size() - world.rank() : 0);
        facts.push_back(offers(parameter) ? 0 : 1);
      }
    }
  }
  evict_all();
  rank_.sequencer.together("settling writes to parameters", [&] { world.all_reduce(facts, comm::Combine::Max); });
  rank_.device.synchronize(); // Uploads and updates may still be using the homes.

  for (std::size_t index = 0; index < parameters.size(); ++index) {
    const auto [bucket, parameter] = parameters[index];
    const int writer = world.size() - static_cast<int>(facts[2 * index]);
    if (writer == world.size()) {
      continue;
    }
    const at::Tensor weights =
        offers(*parameter) ? storage_of(*parameter).stands_for() : at::empty({parameter->range.size()}, bucket->dtype);
    if (facts[(2 * index) + 1] > 0) {
      rank_.sequencer.together("sharing a written parameter", [&] {
        world.broadcast({static_cast<std::byte*>(weights.data_ptr()), weights.nbytes()}, writer);
      });
    }
    store(*bucket, storage_of(*parameter).parameter, weights);
    if (!holds_back) {
      storage_of(*parameter).stand_for({}, bucket->dtype);
    }
  }
  rank_.sequencer.together("the end of settling writes"); // Or a rank could gather half-written homes.
}

} // namespace dt::runtime
