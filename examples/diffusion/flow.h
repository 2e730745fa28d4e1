#pragma once

#include <cstdint>
#include <vector>

#include "examples/diffusion/models/config_source.h"

namespace dt::examples {

class Noise;

/// This says how training picks a place from 0, pure noise, up to 1, the clean image, and what its loss counts.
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

/// Holds the noise levels of diffusers' FlowMatchEulerDiscreteScheduler. At level sigma, a latent is (1 - sigma) x
/// image + sigma x noise.
class FlowSchedule {
 public:
  /// Reads scheduler_config.json. Settings that only sampling reads are checked if it `will_sample`.
  FlowSchedule(const diffusion::ConfigSource& source, bool will_sample);

  /// `place` is from TimestepDensity::draw.
  [[nodiscard]] double training_sigma(double place) const;
  /// Gives `steps` + 1 levels, from 1 down to 0.
  [[nodiscard]] std::vector<double> sampling_sigmas(std::int64_t steps, std::int64_t image_tokens) const;
  /// Gives what the transformer is told of a level.
  [[nodiscard]] double timestep(double sigma) const;

 private:
  // The defaults are those of diffusers' class.
  std::int64_t levels_ = 1000;
  double shift_ = 1;
  bool dynamic_ = false;
  bool exponential_ = true;
  double base_tokens_ = 256;
  double max_tokens_ = 4096;
  double base_shift_ = 0.5;
  double max_shift_ = 1.15;
};

} // namespace dt::examples
