#include "examples/diffusion/flow.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>

#include "examples/diffusion/models/config_file.h"
#include "examples/support/tensors.h"

namespace dt::examples {
namespace {

double shifted(double sigma, double shift) {
  return shift * sigma / (1 + ((shift - 1) * sigma));
}

void refuse_unsupported_sampling(const diffusion::ConfigFile& config) {
  const std::string problem = "is not supported in validation. Remove it, or leave out --validation_prompt";
  for (const char* name :
       {"invert_sigmas", "use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "stochastic_sampling"}) {
    bool set = false;
    config.read({{name, &set}});
    config.checks().require(!set, name, problem);
  }
  double terminal = 0;
  config.read({{"shift_terminal", &terminal}});
  config.checks().require(terminal == 0, "shift_terminal", problem);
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
  const diffusion::ConfigFile config(source, "scheduler_config.json");
  config.require_one_of("_class_name", {"FlowMatchEulerDiscreteScheduler"});
  std::string shift_type = "exponential";
  config.read({{"num_train_timesteps", &levels_},
               {"shift", &shift_},
               {"use_dynamic_shifting", &dynamic_},
               {"time_shift_type", &shift_type},
               {"base_image_seq_len", &base_tokens_},
               {"max_image_seq_len", &max_tokens_},
               {"base_shift", &base_shift_},
               {"max_shift", &max_shift_}});
  exponential_ = shift_type == "exponential";

  config.checks().size("num_train_timesteps", levels_);
  config.checks().require(shift_ > 0, "shift", "must be positive");
  config.checks().require(base_tokens_ != max_tokens_, "base_image_seq_len", R"(must differ from "max_image_seq_len")");
  if (will_sample) {
    refuse_unsupported_sampling(config);
  }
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
