#include "examples/images/resize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>
#include <stdexcept>

namespace dt::examples {
namespace {

// Pillow's result depends on its fixed-point weights, and on rounding to 8 bits between the two passes.
constexpr int kWeightBits = 22;

/// Holds the run of source pixels that makes up one target pixel.
struct Taps {
  int first = 0;
  std::vector<std::int32_t> weights;
};

double sinc(double x) {
  return x == 0 ? 1 : std::sin(x * std::numbers::pi) / (x * std::numbers::pi);
}

double radius_of(Filter filter) {
  switch (filter) {
    case Filter::Lanczos:
      return 3;
    case Filter::Bicubic:
      return 2;
    case Filter::Bilinear:
    case Filter::Hamming:
      return 1;
    default:
      return 0.5;
  }
}

double response(Filter filter, double offset) {
  if (filter == Filter::Box) {
    return offset > -0.5 && offset <= 0.5 ? 1 : 0;
  }
  const double x = std::abs(offset);
  if (x >= radius_of(filter)) {
    return 0;
  }
  switch (filter) {
    case Filter::Lanczos:
      return sinc(x) * sinc(x / 3);
    case Filter::Bicubic: // Keys' kernel with a = -1/2.
      return x < 1 ? (((1.5 * x) - 2.5) * x * x) + 1 : -0.5 * (((((x - 5) * x) + 8) * x) - 4);
    case Filter::Hamming:
      return x == 0 ? 1 : sinc(x) * (0.54F + (0.46F * std::cos(x * std::numbers::pi)));
    default:
      return 1 - x;
  }
}

Taps filtered_taps(std::int64_t target, double scale, int source_size, Filter filter) {
  const double stretch = std::max(scale, 1.0);
  const double radius = radius_of(filter) * stretch;
  const double centre = (static_cast<double>(target) + 0.5) * scale;
  const auto nearest = [](double position) { return static_cast<int>(std::floor(position + 0.5)); };
  Taps taps{.first = std::max(nearest(centre - radius), 0)};
  std::vector<double> weights;
  for (int x = taps.first; x < std::min(nearest(centre + radius), source_size); ++x) {
    weights.push_back(response(filter, (x - centre + 0.5) * (1 / stretch)));
  }
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (const double weight : weights) {
    taps.weights.push_back(static_cast<std::int32_t>(std::lround(std::ldexp(weight / sum, kWeightBits))));
  }
  return taps;
}

/// Gives the taps of `count` pixels from `first` on, when `source_size` pixels are scaled to `scaled_size`.
std::vector<Taps> window_taps(int source_size, int scaled_size, int first, int count, Filter filter) {
  const double scale = source_size / static_cast<double>(scaled_size);
  std::vector<Taps> taps;
  if (filter != Filter::Nearest && source_size != scaled_size) {
    for (int target = first; target < first + count; ++target) {
      taps.push_back(filtered_taps(target, scale, source_size, filter));
    }
    return taps;
  }
  double position = scale / 2; // It is summed, not multiplied: its rounding errors decide Pillow's ties.
  for (int target = 0; target < first + count; ++target, position += scale) {
    if (target >= first) {
      taps.push_back({std::min(static_cast<int>(position), source_size - 1), {1 << kWeightBits}});
    }
  }
  return taps;
}

enum class Axis : std::uint8_t { Across, Down };

/// Resamples `lines` rows or columns, from `first_line` on.
Image resample(const Image& source, Axis axis, const std::vector<Taps>& all_taps, int first_line, int lines) {
  const bool down = axis == Axis::Down;
  const int size = static_cast<int>(all_taps.size());
  const std::size_t stride = std::size_t{Image::kChannels} * (down ? source.width : 1);
  Image result = down ? Image(lines, size) : Image(size, lines);
  for (int y = 0; y < result.height; ++y) {
    for (int x = 0; x < result.width; ++x) {
      const Taps& taps = all_taps[down ? y : x];
      const std::uint8_t* input = down ? source.at(first_line + x, taps.first) : source.at(taps.first, first_line + y);
      std::array<std::int32_t, Image::kChannels> sums{};
      for (std::size_t i = 0; i < taps.weights.size(); ++i) {
        for (std::size_t channel = 0; channel < sums.size(); ++channel) {
          sums[channel] += taps.weights[i] * input[(i * stride) + channel];
        }
      }
      std::ranges::transform(sums, result.at(x, y), [](std::int32_t sum) {
        return static_cast<std::uint8_t>(std::clamp((sum + (1 << (kWeightBits - 1))) >> kWeightBits, 0, 255));
      });
    }
  }
  return result;
}

/// The first pass covers only the lines that the second reads, which in a long, thin image are few.
Image resample_both(const Image& source, Axis first_axis, const std::vector<Taps>& first, std::vector<Taps> second) {
  const int begin = std::min(second.front().first, second.back().first);
  int end = begin;
  for (Taps& taps : second) {
    end = std::max(end, taps.first + static_cast<int>(taps.weights.size()));
    taps.first -= begin;
  }
  return resample(resample(source, first_axis, first, begin, end - begin),
                  first_axis == Axis::Down ? Axis::Across : Axis::Down, second, 0, static_cast<int>(first.size()));
}

} // namespace

const std::map<std::string, Filter>& filters_by_name() {
  static const std::map<std::string, Filter> filters = {
      {"nearest", Filter::Nearest},   {"nearest_exact", Filter::Nearest}, {"box", Filter::Box},
      {"bilinear", Filter::Bilinear}, {"hamming", Filter::Hamming},       {"bicubic", Filter::Bicubic},
      {"lanczos", Filter::Lanczos}};
  return filters;
}

Framing centred(Size source, Size target) {
  const auto in_proportion = [](std::int64_t side, std::int64_t to, std::int64_t from) {
    return static_cast<int>(std::min<std::int64_t>(side * to / from, std::numeric_limits<int>::max()));
  };
  // Halves go to the even neighbour, as with Python's round().
  const auto half = [](int excess) { return static_cast<int>(std::lrint(excess / 2.0)); };
  const Size scaled{std::max(target.width, in_proportion(source.width, target.height, source.height)),
                    std::max(target.height, in_proportion(source.height, target.width, source.width))};
  return {scaled, target, half(scaled.width - target.width), half(scaled.height - target.height)};
}

Image frame(const Image& image, const Framing& framing, Filter filter) {
  const auto& [scaled, size, left, top, flipped] = framing;
  if (left < 0 || top < 0 || size.width > scaled.width - left || size.height > scaled.height - top) {
    throw std::invalid_argument("the window does not lie within the scaled image");
  }
  const int first_column = flipped ? scaled.width - left - size.width : left;
  std::vector<Taps> columns = window_taps(image.width, scaled.width, first_column, size.width, filter);
  if (flipped) {
    std::ranges::reverse(columns);
  }
  const std::vector<Taps> rows = window_taps(image.height, scaled.height, top, size.height, filter);
  // The order shows in the rounding. Pillow 13 starts downwards where that sheds over twice as many lines.
  const std::int64_t shed_rows = image.height - scaled.height;
  if (shed_rows > 0 && shed_rows > std::int64_t{2} * (image.width - scaled.width)) {
    return resample_both(image, Axis::Down, rows, columns);
  }
  return resample_both(image, Axis::Across, columns, rows);
}

} // namespace dt::examples
