#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "offload/range.h"

namespace dt::partition {

using offload::kAlignment;
using offload::Range;

/// Consecutive parameters of one type in one flat run. The gaps between them hold zeros.
struct BucketLayout {
  std::size_t first_parameter = 0;
  std::vector<Range> parameters;
  /// A multiple of kAlignment for each rank.
  std::int64_t numel = 0;
};

/// Cuts parameters, given by their element counts, into buckets of at most `target` elements before padding. A larger
/// parameter shares its bucket with at most a sixteenth of that, such as its bias: tiny buckets would cost a transfer
/// each, and split the room that large ones need.
[[nodiscard]] std::vector<BucketLayout> lay_out(std::span<const std::int64_t> numels, std::int64_t target, int ranks);

/// Part `index` of `count` nearly equal ones. With a bucket's `numel` and its ranks, they are equal.
[[nodiscard]] Range shard_of(std::int64_t numel, int index, int count);

} // namespace dt::partition
