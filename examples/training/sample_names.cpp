#include "examples/training/sample_names.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <vector>

#include "examples/data/digest.h"

namespace dt::examples {

std::string name_samples(const Task& task, SampleOrder& order, std::int64_t global_batch, std::int64_t first,
                         std::int64_t last, std::size_t most) {
  std::map<std::size_t, std::set<std::int64_t>> steps_of;
  for (std::int64_t step = first; step <= last; ++step) {
    for (std::int64_t place = 0; place < global_batch; ++place) {
      steps_of[order.at(step - 1, place).sample].insert(step);
    }
  }
  std::vector<std::size_t> samples;
  for (const auto& [sample, steps] : steps_of) {
    samples.push_back(sample);
  }
  std::ranges::stable_sort(samples, std::greater{}, [&](std::size_t sample) { return steps_of[sample].size(); });
  std::string names;
  for (std::size_t index = 0; index < std::min(most, samples.size()); ++index) {
    names += (index == 0 ? "" : ", ") + task.name_of(samples[index]);
  }
  return samples.size() > most ? fmt::format("{} and {} more", names, samples.size() - most) : names;
}

std::string digest_of_samples(const Task& task) {
  const std::vector<std::size_t> classes = task.shape_classes();
  std::string listing;
  for (std::size_t sample = 0; sample < classes.size(); ++sample) {
    const std::string name = task.name_of(sample);
    listing += fmt::format("{} {}/", classes[sample], name.substr(name.rfind('/') + 1));
  }
  return digest_of(listing);
}

} // namespace dt::examples
