#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "offload/kernels/host_kernels.h"
#include "offload/kernels/moment_codes.h"

namespace dt::testing {

/// 8-bit AdamW on one parameter, in double and by tables of the codes' values. It shares only the noise with dt.
class CodedReference {
 public:
  static constexpr std::size_t kBlock = 256;

  explicit CodedReference(const std::vector<float>& initial)
      : masters(initial.begin(), initial.end()),
        mean_codes(initial.size()),
        square_codes(initial.size()),
        mean_scales((initial.size() + kBlock - 1) / kBlock),
        square_scales(mean_scales.size()) {}

  [[nodiscard]] double mean(std::size_t i) const {
    return std::copysign(mean_table_[std::abs(mean_codes[i])], mean_codes[i]) * mean_scales[i / kBlock];
  }
  [[nodiscard]] double square(std::size_t i) const {
    return square_table_[square_codes[i]] * square_scales[i / kBlock];
  }

  /// Takes the settings from `run`.
  void step(const std::vector<float>& gradient, const offload::AdamWRun& run, bool without_masters) {
    using offload::codes::Rounded;
    for (std::size_t begin = 0; begin < masters.size(); begin += kBlock) {
      const std::size_t end = std::min(begin + kBlock, masters.size());
      std::vector<double> means;
      std::vector<double> squares;
      double largest_mean = 0x1p-90;
      double largest_square = 0x1p-90;
      for (std::size_t i = begin; i < end; ++i) {
        const double g = gradient[i] * run.gradient_factor;
        const double m = means.emplace_back((run.beta1 * mean(i)) + ((1 - run.beta1) * g));
        const double v = squares.emplace_back((run.beta2 * square(i)) + ((1 - run.beta2) * g * g));
        largest_mean = std::max(largest_mean, std::abs(m));
        largest_square = std::max(largest_square, v);
        const double direction =
            m / (1 - std::pow(run.beta1, run.step)) / (std::sqrt(v / (1 - std::pow(run.beta2, run.step))) + run.eps);
        masters[i] -= run.lr * (direction + (run.weight_decay * masters[i]));
        if (without_masters && masters[i] != 0) {
          const double unit = std::ldexp(1, std::ilogb(masters[i]) - 7);
          const double units = std::floor((std::abs(masters[i]) / unit) + draw(Rounded::Weight, run.step, i));
          masters[i] = std::copysign(units * unit, masters[i]);
        }
      }
      mean_scales[begin / kBlock] = static_cast<float>(largest_mean);
      square_scales[begin / kBlock] = static_cast<float>(largest_square);
      for (std::size_t i = begin; i < end; ++i) {
        const int code = pick(mean_table_, std::abs(means[i - begin]) / largest_mean, draw(Rounded::Mean, run.step, i));
        mean_codes[i] = static_cast<std::int8_t>(means[i - begin] < 0 ? -code : code);
        square_codes[i] = pick(square_table_, squares[i - begin] / largest_square, draw(Rounded::Square, run.step, i));
      }
    }
  }

  std::vector<double> masters;
  std::vector<std::int8_t> mean_codes;
  std::vector<std::uint8_t> square_codes;
  std::vector<float> mean_scales;
  std::vector<float> square_scales;

 private:
  /// Eight even steps to each doubling, up to 1.
  static std::vector<double> table(int size, bool from_zero) {
    std::vector<double> values;
    for (int code = 1; code <= size; ++code) {
      values.push_back(std::ldexp(1 + ((code % 8) / 8.0), (code / 8) - (size / 8)));
    }
    const double least = from_zero ? values.front() : 0;
    for (double& value : values) {
      value -= least;
    }
    return values;
  }

  static double draw(offload::codes::Rounded rounded, std::int64_t step, std::size_t i) {
    const offload::codes::Noise noise(rounded, step);
    return static_cast<std::uint32_t>((noise.slope * i) + noise.offset) / 0x1p32;
  }

  static int pick(const std::vector<double>& values, double value, double uniform) {
    const auto above = std::clamp(std::ranges::upper_bound(values, value), values.begin() + 1, values.end() - 1);
    const double fraction = std::clamp((value - above[-1]) / (*above - above[-1]), 0.0, 1.0);
    return static_cast<int>(above - values.begin()) - (fraction + uniform < 1 ? 1 : 0);
  }

  std::vector<double> mean_table_ = table(128, true);
  std::vector<double> square_table_ = table(256, false);
};

} // namespace dt::testing
