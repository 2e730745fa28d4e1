#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "examples/diffusion/models/config_source.h"

namespace dt::diffusion {

/// This says what a UNet is trained to tell from a noisy latent.
enum class Prediction : std::uint8_t { Epsilon, Velocity };

/// Holds the noise levels of diffusers' DDPMScheduler. With a for alpha_bar(t), the latent at timestep t is sqrt(a) x
/// image + sqrt(1 - a) x noise.
class NoiseSchedule {
 public:
  /// Reads the source's scheduler_config.json, whichever class it names. Throws InputError for a schedule of another
  /// kind, such as EDM's or a flow's.
  explicit NoiseSchedule(const ConfigSource& source);

  /// Timesteps go from 0 to one less than this.
  [[nodiscard]] std::int64_t timesteps() const { return std::ssize(alpha_bars_); }
  [[nodiscard]] Prediction prediction() const { return prediction_; }
  /// Gives the cumulative product of the alphas. With zero terminal SNR the last one is 0.
  [[nodiscard]] double alpha_bar(std::int64_t timestep) const { return alpha_bars_.at(timestep); }
  [[nodiscard]] double snr(std::int64_t timestep) const;
  /// Gives the factor on a sample's loss under --snr_gamma, for this prediction.
  [[nodiscard]] double min_snr_weight(std::int64_t timestep, double gamma) const;

  /// Gives the model's input, in fp32. `alpha_bars` is [batch], on the device of the others.
  [[nodiscard]] static at::Tensor add_noise(const at::Tensor& latents, const at::Tensor& noise,
                                            const at::Tensor& alpha_bars);
  /// Gives what the model should give for that input, in fp32.
  [[nodiscard]] at::Tensor target(const at::Tensor& latents, const at::Tensor& noise,
                                  const at::Tensor& alpha_bars) const;

 private:
  std::vector<double> alpha_bars_;
  Prediction prediction_;
};

} // namespace dt::diffusion
