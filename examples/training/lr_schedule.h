#pragma once

#include <cstdint>

namespace dt::examples {

/// Computes the learning-rate schedules of diffusers' `get_scheduler`.
struct LrSchedule {
  enum class Shape : std::uint8_t { Constant, ConstantWithWarmup, Linear, Cosine, CosineWithRestarts, Polynomial };

  /// This is where Shape::Polynomial ends.
  static constexpr double kPolynomialFloor = 1e-7;

  Shape shape = Shape::Constant;
  std::int64_t warmup_steps = 0;
  std::int64_t cycles = 1;
  double power = 1;

  /// Gives the rate of the update that follows `done` others, in a run of `total`. `done` is less than `total`.
  [[nodiscard]] double rate(double peak, std::int64_t done, std::int64_t total) const;
};

} // namespace dt::examples
