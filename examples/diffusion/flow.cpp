#include "examples/diffusion/flow.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "examples/diffusion/json_file.h"
#include "examples/support/tensors.h"

namespace dt::examples {
namespace {

double shifted(double sigma, double shift) {
  return shift * sigma / (1 + ((shift - 1) * sigma));
}

} // namespace

double TimestepDensity::draw(Noise& noise) const {
  if (shape == Shape::LogitNormal) {
    return 1 / (1 + std::exp(-logit_mean - (logit_std * noise.normal())));
  }
  const double u = noise.uniform();
  return shape == Shape::Mode ? 1 - u - (mode_scale * (std::pow(std::cos(std::numbers::pi * u / 2), 2) - 1 + u)) : u;
}

double TimestepDensity::weight(double sigma) const {
  if (shape == Shape::SigmaSqrt) {
    return 1 / (sigma * sigma);
  }
  return shape == Shape::Cosmap ? 2 / (std::numbers::pi * (1 - (2 * sigma) + (2 * sigma * sigma))) : 1;
}

FlowSchedule::FlowSchedule(const diffusion::ConfigSource& source, bool will_sample) {
  const JsonFile config(source.folder / "scheduler_config.json", source.text);
  const std::string expected = "FlowMatchEulerDiscreteScheduler";
  if (const auto name = config.get("_class_name", expected); name != expected) {
    config.refuse("the class " + name + " is not supported. FLUX takes " + expected + ".");
  }
  levels_ = config.get<std::int64_t>("num_train_timesteps", 1000);
  shift_ = config.get("shift", 1.0);
  dynamic_ = config.get("use_dynamic_shifting", false);
  exponential_ = config.get<std::string>("time_shift_type", "exponential") == "exponential";
  base_tokens_ = config.get("base_image_seq_len", 256.0);
  max_tokens_ = config.get("max_image_seq_len", 4096.0);
  base_shift_ = config.get("base_shift", 0.5);
  max_shift_ = config.get("max_shift", 1.15);
  if (levels_ < 1 || shift_ <= 0 || base_tokens_ == max_tokens_) {
    config.refuse("num_train_timesteps and shift must be positive, and the two image_seq_len must differ.");
  }

  const auto forbid = [&](const std::string& name, bool set) {
    if (set && will_sample) {
      config.refuse("validation does not support \"" + name + "\". Remove it, or leave out --validation_prompt.");
    }
  };
  for (const char* name :
       {"invert_sigmas", "use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "stochastic_sampling"}) {
    forbid(name, config.get(name, false));
  }
  forbid("shift_terminal", config.get("shift_terminal", 0.0) != 0);
}

double FlowSchedule::training_sigma(double place) const {
  const auto levels = static_cast<double>(levels_);
  const double sigma = 1 - (std::clamp(std::floor(place * levels), 0.0, levels - 1) / levels);
  // A model that shifts by the size of the image, as FLUX.1-dev does, does so only when sampling.
  return dynamic_ ? sigma : shifted(sigma, shift_);
}

std::vector<double> FlowSchedule::sampling_sigmas(std::int64_t steps, std::int64_t image_tokens) const {
  double shift = shift_;
  if (dynamic_) {
    const double size = (static_cast<double>(image_tokens) - base_tokens_) / (max_tokens_ - base_tokens_);
    const double mu = std::lerp(base_shift_, max_shift_, size);
    shift = exponential_ ? std::exp(mu) : mu;
  }
  std::vector<double> sigmas;
  for (std::int64_t left = steps; left >= 0; --left) {
    sigmas.push_back(shifted(static_cast<double>(left) / static_cast<double>(steps), shift));
  }
  return sigmas;
}

double FlowSchedule::timestep(double sigma) const {
  return sigma * static_cast<double>(levels_) / 1000;
}

} // namespace dt::examples
