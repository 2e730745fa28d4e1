#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

namespace dt::examples {

/// One place in one step's global batch.
struct Draw {
  std::size_t sample;
  /// Of everything else that is random about it.
  std::uint64_t seed;
};

/// Says what fills each step. It knows the size of the global batch, and nothing of how ranks divide it.
///
/// Each epoch is a fresh shuffle, and its last step is filled up from its start. Safe to use from several threads.
class SampleOrder {
 public:
  /// `shape_classes` is the Task's.
  SampleOrder(const std::vector<std::size_t>& shape_classes, std::int64_t global_batch, std::uint64_t seed);

  [[nodiscard]] std::int64_t steps_per_epoch() const { return steps_per_epoch_; }

  /// `step` and `place` count from 0.
  [[nodiscard]] Draw at(std::int64_t step, std::int64_t place);

 private:
  std::size_t sample_count_;
  std::int64_t global_batch_;
  std::int64_t steps_per_epoch_;
  std::uint64_t seed_;

  std::mutex mutex_; // Guards the shuffle that was last asked for.
  std::int64_t epoch_ = -1;
  std::vector<std::size_t> shuffle_;
};

/// Which `count` of `sample_count` samples a shortened data set keeps.
[[nodiscard]] std::vector<std::size_t> random_subset(std::size_t sample_count, std::size_t count, std::uint64_t seed);

} // namespace dt::examples
