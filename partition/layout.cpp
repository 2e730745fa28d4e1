#include "partition/layout.h"

namespace dt::partition {

using offload::round_up;

std::vector<BucketLayout> lay_out(std::span<const std::int64_t> numels, std::int64_t target, int ranks) {
  std::vector<BucketLayout> buckets;
  std::int64_t largest = 0;
  for (std::size_t index = 0; index < numels.size(); ++index) {
    largest = std::max(largest, numels[index]);
    if (buckets.empty() || buckets.back().numel + numels[index] > std::max(target, largest + (target / 16))) {
      buckets.push_back({.first_parameter = index});
      largest = numels[index];
    }
    BucketLayout& bucket = buckets.back();
    bucket.parameters.push_back({bucket.numel, bucket.numel + numels[index]});
    bucket.numel += round_up(numels[index], kAlignment);
  }
  for (BucketLayout& bucket : buckets) {
    bucket.numel = round_up(std::max<std::int64_t>(bucket.numel, 1), kAlignment * ranks);
  }
  return buckets;
}

Range shard_of(std::int64_t numel, int index, int count) {
  return {numel * index / count, numel * (index + 1) / count};
}

} // namespace dt::partition
