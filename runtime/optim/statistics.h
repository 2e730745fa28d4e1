#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "runtime/optim/update_rule.h"
#include "runtime/vocabulary.h"

namespace dt::runtime {

/// What a rule's passes add up for one bucket's shard, in one fp32 tensor on the tier where its update runs: the
/// totals, and then each parameter's statistics for the blocks that the shard has a weight of. See Note [Passes].
class Statistics {
 public:
  struct Held {
    Statistic statistic;
    /// Blocks count from the parameter's start.
    Range blocks;
    /// Where the entries of the parameter's first block would lie in memory(), whether or not they are held.
    std::int64_t origin = 0;

    [[nodiscard]] Range entries_of(Range some) const {
      return {origin + (some.begin * statistic.width), origin + (some.end * statistic.width)};
    }
  };

  /// A block whose weights lie on several ranks. All ranks list the same ones, in the same order.
  struct Split {
    std::size_t parameter = 0;
    int pass = 0;
    std::int64_t width = 0;
    /// The block's entries in memory(). A rank that has none of its weights has no entries.
    Range entries;
  };

  /// `zeros` makes the memory, given its number of entries. It is not called for a rule without passes.
  Statistics(const UpdateRule& rule, const Bucket& bucket, const std::function<at::Tensor(std::int64_t)>& zeros);

  [[nodiscard]] const at::Tensor& memory() const { return memory_; }
  [[nodiscard]] Range totals() const { return {0, rule_.passes().totals}; }
  [[nodiscard]] const std::vector<Split>& splits() const { return splits_; }
  /// Whether parameters have statistics of their own, so that a run must not span two.
  [[nodiscard]] bool is_per_parameter() const { return !parameters_.empty(); }
  [[nodiscard]] std::span<const Held> of(std::size_t parameter) const;

  /// Sets the sums of a pass to what they start from.
  void begin(int pass, const std::vector<Segment>& segments) const;
  /// Gives a run of one parameter, which covers `range` of the bucket, its place and its sums.
  void attach(TensorRun& run, std::size_t parameter, Range range) const;

 private:
  struct OfParameter {
    std::vector<std::int64_t> shape;
    std::vector<Held> held;
  };

  void find_splits(std::size_t parameter, const Held& held);
  [[nodiscard]] at::Tensor entries(Range range) const { return memory_.slice(0, range.begin, range.end); }

  const UpdateRule& rule_;
  const Bucket& bucket_;
  std::vector<OfParameter> parameters_;
  std::vector<Split> splits_;
  at::Tensor memory_;
};

} // namespace dt::runtime
