#include <fmt/format.h>

#include <algorithm>

#include "dt/errors.h"
#include "dt/interop.h"
#include "runtime/optim/optimizer_state.h"
#include "runtime/optim/state_store.h"

namespace dt::runtime {
namespace {

/// At a step the device takes the buckets that forward needs first, so that the host has until the end of forward for
/// the others. During backward the two work side by side, so their buckets alternate.
std::vector<const Bucket*> choose_streamed(const std::vector<const Bucket*>& buckets,
                                           const partition::Placement& placement) {
  std::vector<std::int64_t> sizes;
  double share = 0;
  for (const Bucket* bucket : buckets) {
    share += placement.device_update_share * static_cast<double>(sizes.emplace_back(bucket->shard.size()));
  }
  const std::vector<bool> spread = partition::keep_evenly(sizes, static_cast<std::int64_t>(share));
  std::vector<const Bucket*> streamed;
  for (std::size_t index = 0; index < buckets.size(); ++index) {
    const auto size = static_cast<double>(sizes[index]);
    if (placement.update_in_backward ? spread[index] : share > size / 2) {
      streamed.push_back(buckets[index]);
    }
    share -= size;
  }
  return streamed;
}

} // namespace

StateOptions state_options(const std::vector<OptimizerOptions>& groups, const partition::Placement& placement,
                           bool accumulates, const std::deque<Bucket>& buckets) {
  StateOptions options{.rule = rule_for(groups),
                       .accumulates = accumulates,
                       .keeps_gradients = !placement.update_in_backward,
                       .stores_weights = placement.trained.tier == offload::Tier::Disk,
                       .gradient_queue = placement.gradient_queue};
  const std::string& name = groups.front().rule;
  const Passes passes = options.rule.passes();
  if (placement.update_in_backward && passes.totals > 0) {
    throw InputError(
        fmt::format("--update_in_backward changes weights before all gradients are known, which {} needs for its "
                    "step. Leave the flag out, or choose AdamW or Adafactor.",
                    name));
  }
  if (placement.device_update_share > 0 && (passes.count > 0 || name == interop::kExternalRule)) {
    throw InputError("--device_update_share divides only AdamW's update. Leave it out for this optimizer.");
  }
  std::vector<const Bucket*> trained;
  for (const Bucket& bucket : buckets) {
    if (bucket.trained) {
      trained.push_back(&bucket);
      options.largest_shard = std::max(options.largest_shard, bucket.shard.size());
      options.largest_shard_bytes = std::max(options.largest_shard_bytes, bucket.shard_bytes());
      options.total_shard_bytes += bucket.shard_bytes();
    }
  }
  options.streamed = choose_streamed(trained, placement);
  return options;
}

std::vector<StateArray> stored_arrays(const Bucket& bucket, const StateOptions& options) {
  std::vector<StateArray> arrays = options.rule.arrays();
  if (options.rule.keeps_masters(bucket.dtype)) {
    arrays.push_back({"rest", bucket.dtype == at::kBFloat16 ? at::kShort : at::kFloat});
  }
  if (options.stores_weights) {
    arrays.push_back({"weights", bucket.dtype});
  }
  return arrays;
}

} // namespace dt::runtime
