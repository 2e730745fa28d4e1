#pragma once

#include <ATen/core/Generator.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/engine_impl.h"

// What of an engine a checkpoint holds, under keys that say nothing of buckets or of the ranks' shards.
namespace dt::runtime::checkpoint {

/// One parameter's masters, or one of the optimizer's arrays or running statistics for it. Ranges count the bucket's
/// elements.
struct Array {
  std::string key;
  at::ScalarType dtype = at::kFloat;
  std::vector<std::int64_t> shape;
  OptimizerState* state = nullptr;
  /// These are the index among the rule's arrays, and Statistics::Held::origin. An array with neither is the masters.
  std::optional<std::size_t> index;
  std::optional<std::int64_t> origin;
  /// There are `width` entries for each `block` weights.
  std::int64_t block = 1;
  std::int64_t width = 1;
  Range parameter;

  /// The entries that stand for any of the parameter's weights within `range`.
  [[nodiscard]] Range entries_in(Range range) const;
  /// Those of them whose block begins within `range`, so that each entry belongs to one of several ranges.
  [[nodiscard]] Range entries_from(Range range) const;
  [[nodiscard]] at::Tensor read(Range entries) const;
  void write(Range entries, const at::Tensor& values) const;
};

struct HeldParameter {
  TrainedBucket::Member* member = nullptr;
  /// The masters come first.
  std::vector<Array> arrays;
};

struct HeldBucket {
  Bucket* bucket = nullptr;
  std::vector<HeldParameter> parameters;
};

struct Contents {
  explicit Contents(EngineImpl& impl);

  /// The buckets are in the order in which the next update takes them.
  std::vector<HeldBucket> buckets;
  std::map<std::string, std::string> aliases;
  /// Buffers are named by their model's place and their own name.
  std::vector<NamedTensor> buffers;
  /// These are the optimizers' numbers, by their keys in the checkpoint.
  std::map<std::string, double*> numbers;
  /// These are this rank's default generators, by their keys in the checkpoint.
  std::map<std::string, at::Generator> generators;

 private:
  void add(ShardedOptimizer& sharded, std::size_t optimizer);
};

inline constexpr const char* kWeightsPrefix = "weights/";
inline constexpr const char* kSharedPrefix = "shared/";
[[nodiscard]] std::string model_place(std::size_t optimizer, std::size_t model);
[[nodiscard]] std::string buffers_prefix(int rank);
[[nodiscard]] std::string own_prefix(int rank);

} // namespace dt::runtime::checkpoint
