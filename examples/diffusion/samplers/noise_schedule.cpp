#include "examples/diffusion/samplers/noise_schedule.h"

#include <ATen/TensorOperators.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>

#include "examples/diffusion/models/config_file.h"

namespace dt::diffusion {
namespace {

std::vector<double> read_betas(const ConfigFile& config) {
  std::int64_t count = 1000;
  double start = 0.0001;
  double end = 0.02;
  std::string shape = "linear";
  std::vector<double> betas;
  config.require_one_of("beta_schedule", {"linear", "scaled_linear", "squaredcos_cap_v2"});
  config.read({{"num_train_timesteps", &count},
               {"beta_start", &start},
               {"beta_end", &end},
               {"beta_schedule", &shape},
               {"trained_betas", &betas}});
  config.checks().size("num_train_timesteps", count);
  config.checks().require(count > 1, "num_train_timesteps", "must be at least 2");
  if (!betas.empty()) {
    config.checks().require(std::ssize(betas) == count && std::ranges::min(betas) > 0 && std::ranges::max(betas) < 1,
                            "trained_betas", "must hold \"num_train_timesteps\" values between 0 and 1");
    return betas;
  }
  config.checks().require(start > 0 && start < 1, "beta_start", "must be between 0 and 1");
  config.checks().require(end > 0 && end < 1, "beta_end", "must be between 0 and 1");
  const auto cosine_alpha_bar = [count](std::int64_t t) {
    const double place = static_cast<double>(t) / static_cast<double>(count);
    return std::pow(std::cos((place + 0.008) / 1.008 * std::numbers::pi / 2), 2);
  };
  for (std::int64_t t = 0; t < count; ++t) {
    const double place = static_cast<double>(t) / static_cast<double>(count - 1);
    if (shape == "linear") {
      betas.push_back(std::lerp(start, end, place));
    } else if (shape == "scaled_linear") {
      betas.push_back(std::pow(std::lerp(std::sqrt(start), std::sqrt(end), place), 2));
    } else {
      betas.push_back(std::min(1 - (cosine_alpha_bar(t + 1) / cosine_alpha_bar(t)), 0.999));
    }
  }
  return betas;
}

/// Stretches the signal's scale so that the first timestep keeps its own, and the last has none.
void end_at_zero_snr(std::vector<double>& alpha_bars) {
  const double first = std::sqrt(alpha_bars.front());
  const double last = std::sqrt(alpha_bars.back());
  for (double& alpha_bar : alpha_bars) {
    alpha_bar = std::pow((std::sqrt(alpha_bar) - last) * first / (first - last), 2);
  }
}

/// Gives one value for each row of `batch`, shaped to multiply it.
at::Tensor by_row(const at::Tensor& values, const at::Tensor& batch) {
  std::vector<std::int64_t> shape(batch.dim(), 1);
  shape[0] = -1;
  return values.to(at::kFloat).reshape(shape);
}

} // namespace

NoiseSchedule::NoiseSchedule(const ConfigSource& source) {
  const ConfigFile config(source, "scheduler_config.json");
  std::string class_name;
  std::string prediction = "epsilon";
  bool zero_terminal_snr = false;
  config.read(
      {{"_class_name", &class_name}, {"prediction_type", &prediction}, {"rescale_betas_zero_snr", &zero_terminal_snr}});
  config.checks().require(
      !class_name.starts_with("EDM") && !class_name.starts_with("Flow"), "_class_name",
      "is " + class_name + ", but only models that were trained on DDPM's noise levels are supported here");
  config.require_one_of("prediction_type", {"epsilon", "v_prediction"});
  config.require_one_of("use_flow_sigmas", {"false"});
  prediction_ = prediction == "epsilon" ? Prediction::Epsilon : Prediction::Velocity;

  // diffusers rounds each alpha and each product to fp32, which shows in 1 - alpha_bar at the first timesteps.
  double product = 1;
  for (const double beta : read_betas(config)) {
    product *= 1 - static_cast<float>(beta);
    alpha_bars_.push_back(static_cast<float>(product));
  }
  if (zero_terminal_snr) {
    end_at_zero_snr(alpha_bars_);
  }
}

double NoiseSchedule::snr(std::int64_t timestep) const {
  return alpha_bar(timestep) / (1 - alpha_bar(timestep));
}

double NoiseSchedule::min_snr_weight(std::int64_t timestep, double gamma) const {
  const double ratio = snr(timestep);
  if (prediction_ == Prediction::Velocity) {
    return std::min(ratio, gamma) / (ratio + 1);
  }
  return ratio <= gamma ? 1 : gamma / ratio;
}

at::Tensor NoiseSchedule::add_noise(const at::Tensor& latents, const at::Tensor& noise, const at::Tensor& alpha_bars) {
  const at::Tensor share = by_row(alpha_bars, latents);
  return share.sqrt() * latents + (share.neg() + 1).sqrt() * noise;
}

at::Tensor NoiseSchedule::target(const at::Tensor& latents, const at::Tensor& noise,
                                 const at::Tensor& alpha_bars) const {
  if (prediction_ == Prediction::Epsilon) {
    return noise.to(at::kFloat);
  }
  const at::Tensor share = by_row(alpha_bars, latents);
  return share.sqrt() * noise - (share.neg() + 1).sqrt() * latents;
}

} // namespace dt::diffusion
