#include "examples/training/sample_order.h"

#include <algorithm>

#include "examples/support/random.h"

namespace dt::examples {
namespace {

// The independent streams of a run's seed. Changing one changes every seeded run.
constexpr std::uint64_t kShuffles = 0;
constexpr std::uint64_t kDraws = 1;
constexpr std::uint64_t kSubset = 2;

} // namespace

SampleOrder::SampleOrder(const std::vector<std::size_t>& shape_classes, std::int64_t global_batch, std::uint64_t seed)
    : sample_count_(shape_classes.size()),
      global_batch_(global_batch),
      steps_per_epoch_((std::ssize(shape_classes) + global_batch - 1) / global_batch),
      seed_(seed) {}

Draw SampleOrder::at(std::int64_t step, std::int64_t place) {
  const std::scoped_lock lock(mutex_);
  if (step / steps_per_epoch_ != epoch_) {
    epoch_ = step / steps_per_epoch_;
    shuffle_ = Random(derive_seed(derive_seed(seed_, kShuffles), epoch_)).permutation(sample_count_);
  }
  const std::size_t position = (step % steps_per_epoch_ * global_batch_) + place;
  return {.sample = shuffle_[position % sample_count_],
          .seed = derive_seed(derive_seed(derive_seed(seed_, kDraws), step), place)};
}

std::vector<std::size_t> random_subset(std::size_t sample_count, std::size_t count, std::uint64_t seed) {
  std::vector<std::size_t> kept = Random(derive_seed(seed, kSubset)).permutation(sample_count);
  kept.resize(std::min(count, sample_count));
  std::ranges::sort(kept);
  return kept;
}

} // namespace dt::examples
