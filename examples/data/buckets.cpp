#include "examples/data/buckets.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

namespace dt::examples {

// Beside the square, each allowed width gets the greatest height that keeps within its area, both ways round.
Buckets::Buckets(const std::optional<BucketOptions>& options, int resolution) {
  const auto rounded = [&](int side) { return options ? side / options->step * options->step : side; };
  sizes_ = {{rounded(resolution), rounded(resolution)}};
  if (!options) {
    return;
  }
  for (int width = rounded(options->least + options->step - 1); width <= options->most; width += options->step) {
    const int height = rounded(std::min(options->most, resolution * resolution / std::max(width, 1)));
    if (width > 0 && height >= std::max(options->least, 1)) {
      sizes_.insert(sizes_.end(), {{width, height}, {height, width}});
    }
  }
}

Size Buckets::nearest(Size image) const {
  return *std::ranges::min_element(sizes_, {}, [&](Size size) {
    return std::abs(std::log(1.0 * size.width * image.height / size.height / image.width));
  });
}

std::string describe_buckets(const std::vector<Size>& sizes) {
  std::map<Size, std::size_t> counts;
  for (const Size size : sizes) {
    ++counts[size];
  }
  std::string list;
  for (const auto& [size, count] : counts) {
    list += fmt::format("{}{} of {}x{}", list.empty() ? "" : ", ", count, size.width, size.height);
  }
  return "Images in each bucket: " + list + ".";
}

std::vector<std::size_t> classes_of(const std::vector<Size>& sizes) {
  std::map<Size, std::size_t> numbers;
  std::vector<std::size_t> classes;
  for (const Size size : sizes) {
    classes.push_back(numbers.emplace(size, numbers.size()).first->second);
  }
  return classes;
}

} // namespace dt::examples
