#pragma once

#include <cstdint>
#include <vector>

#include "examples/diffusion/models/config_source.h"

namespace dt::examples {

class Noise;

/// How training picks a place from 0, pure noise, up to 1, the clean image, and what its loss counts.
struct TimestepDensity {
  /// The last two draw as Uniform does.
  enum class Shape : std::uint8_t { Uniform, LogitNormal, Mode, SigmaSqrt, Cosmap };

  Shape shape = Shape::LogitNormal;
  double logit_mean = 0;
  double logit_std = 1;
  double mode_scale = 1.29;

  [[nodiscard]] double draw(Noise& noise) const;
  [[nodiscard]] double weight(double sigma) const;
};

/// The noise levels of diffusers' FlowMatchEulerDiscreteScheduler. At level sigma, a latent is
/// (1 - sigma) x image + sigma x noise.
class FlowSchedule {
 public:
  /// Reads scheduler_config.json. Settings that only sampling reads are checked if it `will_sample`.
  FlowSchedule(const diffusion::ConfigSource& source, bool will_sample);

  /// `place` is from TimestepDensity::draw.
  [[nodiscard]] double training_sigma(double place) const;
  /// `steps` + 1 levels, from 1 down to 0.
  [[nodiscard]] std::vector<double> sampling_sigmas(std::int64_t steps, std::int64_t image_tokens) const;
  /// What the transformer is told of a level.
  [[nodiscard]] double timestep(double sigma) const;

 private:
  std::int64_t levels_;
  double shift_;
  bool dynamic_;
  bool exponential_;
  double base_tokens_;
  double max_tokens_;
  double base_shift_;
  double max_shift_;
};

} // namespace dt::examples
