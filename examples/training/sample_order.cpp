#include "examples/training/sample_order.h"

#include <algorithm>
#include <map>

#include "examples/support/random.h"

namespace dt::examples {

SampleOrder::SampleOrder(const std::vector<std::size_t>& shape_classes, std::int64_t global_batch, std::uint64_t seed)
    : seed_(seed) {
  std::map<std::size_t, std::size_t> numbers;
  std::vector<std::size_t> counts;
  for (const std::size_t shape_class : shape_classes) {
    const std::size_t number = numbers.emplace(shape_class, numbers.size()).first->second;
    classes_.push_back(number);
    counts.resize(numbers.size());
    if (counts[number]++ % global_batch == 0) {
      runs_.push_back({number, counts[number] - 1});
    }
  }
  members_.resize(numbers.size());
  run_order_.resize(runs_.size());
  std::iota(run_order_.begin(), run_order_.end(), 0);
}

void SampleOrder::shuffle(std::int64_t epoch) {
  epoch_ = epoch;
  Random random(derive_seed(derive_seed(seed_, kShuffles), epoch));
  std::ranges::fill(members_, std::vector<std::size_t>());
  for (const std::size_t sample : random.permutation(classes_.size())) {
    members_[classes_[sample]].push_back(sample);
  }
  if (members_.size() > 1) {
    run_order_ = random.permutation(runs_.size());
  }
}

Draw SampleOrder::at(std::int64_t step, std::int64_t place) {
  const std::scoped_lock lock(mutex_);
  if (step / steps_per_epoch() != epoch_) {
    shuffle(step / steps_per_epoch());
  }
  const Run& run = runs_[run_order_[step % steps_per_epoch()]];
  const std::vector<std::size_t>& members = members_[run.shape_class];
  return {.sample = members[(run.first + place) % members.size()],
          .seed = derive_seed(derive_seed(derive_seed(seed_, kDraws), step), place)};
}

std::vector<std::size_t> random_subset(std::size_t sample_count, std::size_t count, std::uint64_t seed) {
  std::vector<std::size_t> kept = Random(derive_seed(seed, kSubset)).permutation(sample_count);
  kept.resize(std::min(count, sample_count));
  std::ranges::sort(kept);
  return kept;
}

} // namespace dt::examples
