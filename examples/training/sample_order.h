#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

namespace dt::examples {

// These are the independent streams of a run's seed. Changing one changes every seeded run.
inline constexpr std::uint64_t kShuffles = 0;
inline constexpr std::uint64_t kDraws = 1;
inline constexpr std::uint64_t kSubset = 2;
inline constexpr std::uint64_t kInitialWeights = 3;
inline constexpr std::uint64_t kClassImages = 4;
inline constexpr std::uint64_t kHeldOutImages = 5;
inline constexpr std::uint64_t kHeldOutNoise = 6;

/// This is one place in one step's global batch.
struct Draw {
  std::size_t sample;
  /// This seeds everything else that is random about it.
  std::uint64_t seed;
};

/// Says what fills each step. It knows the size of the global batch, and nothing of how ranks divide it.
///
/// Each epoch is a fresh shuffle. A step takes samples of one shape class, and a class's last step is filled up from
/// its first. It is safe to use from several threads.
class SampleOrder {
 public:
  /// `shape_classes` is the Task's.
  SampleOrder(const std::vector<std::size_t>& shape_classes, std::int64_t global_batch, std::uint64_t seed);

  [[nodiscard]] std::int64_t steps_per_epoch() const { return std::ssize(runs_); }

  /// `step` and `place` count from 0.
  [[nodiscard]] Draw at(std::int64_t step, std::int64_t place);

 private:
  /// Holds the samples of one step, as a place in their class's shuffle.
  struct Run {
    std::size_t shape_class = 0;
    std::size_t first = 0;
  };

  void shuffle(std::int64_t epoch);

  std::vector<std::size_t> classes_; // Each sample has a class, numbered from 0 without gaps.
  std::uint64_t seed_;
  std::vector<Run> runs_;

  std::mutex mutex_; // Guards the shuffle that was last asked for.
  std::int64_t epoch_ = -1;
  std::vector<std::vector<std::size_t>> members_; // These are the samples of each class.
  std::vector<std::size_t> run_order_;
};

/// Says which `count` of `sample_count` samples a shortened data set keeps.
[[nodiscard]] std::vector<std::size_t> random_subset(std::size_t sample_count, std::size_t count, std::uint64_t seed);

} // namespace dt::examples
