#include "examples/diffusion/samplers/sampler.h"

#include <ATen/TensorOperators.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>
#include <utility>
#include <vector>

#include "dt/errors.h"
#include "examples/diffusion/models/config_file.h"

// Every coefficient is worked out on the host, so the device only ever scales and adds latents.

namespace dt::diffusion {
namespace {

constexpr const char* kFile = "scheduler_config.json";

constexpr std::array<std::pair<std::string_view, SamplerKind>, 6> kClasses = {{
    {"UniPCMultistepScheduler", SamplerKind::UniPc},
    {"DPMSolverMultistepScheduler", SamplerKind::DpmSolver},
    {"DDPMScheduler", SamplerKind::Ddpm},
    {"PNDMScheduler", SamplerKind::Pndm},
    {"DDIMScheduler", SamplerKind::Ddim},
    {"EulerDiscreteScheduler", SamplerKind::Euler},
}};

bool is_multistep(SamplerKind kind) {
  return kind == SamplerKind::UniPc || kind == SamplerKind::DpmSolver;
}

/// The others step from one of training's timesteps to another.
bool steps_in_sigmas(SamplerKind kind) {
  return is_multistep(kind) || kind == SamplerKind::Euler;
}

void refuse_unsupported(const ConfigFile& config, SamplerKind kind) {
  config.require_one_of("timestep_spacing", {"linspace", "leading", "trailing"});
  if (kind != SamplerKind::Pndm && kind != SamplerKind::Euler) {
    config.require_one_of("thresholding", {"false"});
  }
  if (steps_in_sigmas(kind)) {
    config.require_one_of("use_exponential_sigmas", {"false"});
    config.require_one_of("use_beta_sigmas", {"false"});
    config.require_one_of("final_sigmas_type", {"zero"});
    config.require_absent("sigma_min", "a range of noise of its own");
    config.require_absent("sigma_max", "a range of noise of its own");
  }
  if (is_multistep(kind)) {
    config.require_one_of("solver_order", {"2"});
  }
  // A class takes the solver types of its relatives to mean its own default.
  switch (kind) {
    case SamplerKind::UniPc:
      config.require_one_of("solver_type", {"bh2", "midpoint", "heun", "logrho"});
      config.require_one_of("predict_x0", {"true"});
      config.require_one_of("lower_order_final", {"true"});
      config.require_one_of("disable_corrector", {"[]"});
      break;
    case SamplerKind::DpmSolver:
      config.require_one_of("solver_type", {"midpoint", "bh1", "bh2", "logrho"});
      config.require_one_of("algorithm_type", {"dpmsolver++", "deis"});
      config.require_one_of("use_lu_lambdas", {"false"});
      config.require_absent("lambda_min_clipped", "a range of noise of its own");
      break;
    case SamplerKind::Ddpm:
      config.require_one_of("variance_type", {"fixed_small", "fixed_small_log"});
      break;
    case SamplerKind::Pndm: {
      bool skips = false;
      config.read({{"skip_prk_steps", &skips}});
      config.checks().require(skips, "skip_prk_steps", "is not true, but only true is supported here");
      config.require_one_of("rescale_betas_zero_snr", {"false"});
      break;
    }
    case SamplerKind::Euler:
      config.require_one_of("interpolation_type", {"linear"});
      config.require_one_of("timestep_type", {"discrete"});
      break;
    case SamplerKind::Ddim:
      break;
  }
}

/// A latent at this level is signal x image + noise x standard normal.
struct Level {
  explicit Level(double alpha_bar) : signal(std::sqrt(alpha_bar)), noise(std::sqrt(1 - alpha_bar)) {}

  /// `sigma` is noise / signal.
  [[nodiscard]] static Level of_sigma(double sigma) { return Level(1 / (1 + (sigma * sigma))); }
  /// Gives half the logarithm of the SNR, which is infinite for the clean image.
  [[nodiscard]] double lambda() const { return std::log(signal) - std::log(noise); }

  double signal;
  double noise;
};

/// This is one stop on the way from noise to the image.
struct Stop {
  double timestep;
  Level level;
};

/// This is one batch's way through a sampler.
class Run {
 public:
  Run(const NoiseSchedule& schedule, SamplerKind kind, const Sampler::Settings& settings, const Denoiser& model,
      std::int64_t steps)
      : schedule_(schedule), kind_(kind), settings_(settings), model_(model), steps_(steps) {}

  [[nodiscard]] at::Tensor euler(const at::Tensor& noise) const {
    const std::vector<Stop> way = stops();
    // diffusers keeps these latents divided by the signal, and starts them at sigma unless the spacing is "leading".
    at::Tensor x = settings_.timestep_spacing == "leading" ? noise : noise * way[0].level.noise;
    for (std::size_t i = 0; i + 1 < way.size(); ++i) {
      const at::Tensor output = predict(x, way[i].timestep);
      x = image_in(x, output, way[i].level) * way[i + 1].level.signal +
          noise_in(x, output, way[i].level) * way[i + 1].level.noise;
    }
    return x;
  }

  /// This is DPM-Solver++ 2M. UniPC of order 2 with "bh2" predicts the same way, and then corrects each step with the
  /// next step's prediction.
  [[nodiscard]] at::Tensor multistep(at::Tensor x) const {
    const std::vector<Stop> way = stops();
    const auto lambda = [&](std::size_t i) { return way[i].level.lambda(); };
    at::Tensor image;       // This is the latest estimate.
    at::Tensor slope;       // Its change since the one before, scaled to the length of the step from it.
    at::Tensor first_order; // This is where that step leads without the slope.
    for (std::size_t i = 0;; ++i) {
      const Level& level = way[i].level;
      const at::Tensor before = std::exchange(image, image_in(x, predict(x, way[i].timestep), level));
      if (i + 2 == way.size()) {
        return image;
      }
      const double last_step = i == 0 ? 0 : lambda(i) - lambda(i - 1);
      if (kind_ == SamplerKind::UniPc && i > 0) {
        const double gain = -level.signal * std::expm1(-last_step);
        if (i == 1) {
          x = first_order + (image - before) * (gain / 2);
        } else {
          const auto [of_slope, of_change] = corrector_weights(last_step, lambda(i - 1) - lambda(i - 2));
          x = first_order + slope * (gain * of_slope) + (image - before) * (gain * of_change);
        }
      }
      const Level& next = way[i + 1].level;
      const double step = lambda(i + 1) - lambda(i);
      const double gain = -next.signal * std::expm1(-step);
      x = first_order = x * (next.noise / level.noise) + image * gain;
      if (i > 0) {
        slope = (image - before) * (step / last_step);
        x = first_order + slope * (gain / 2);
      }
    }
  }

  [[nodiscard]] at::Tensor ddpm(const NoiseSource& noise) const {
    const std::vector<double> times = timesteps();
    at::Tensor x = noise().to(at::kFloat);
    for (std::size_t i = 0; i < times.size(); ++i) {
      const Level level = level_at(times[i]);
      const Level next = i + 1 < times.size() ? level_at(times[i + 1]) : Level(1);
      at::Tensor image = image_in(x, predict(x, times[i]), level);
      if (settings_.clip_sample) {
        image = image.clamp(-settings_.clip_sample_range, settings_.clip_sample_range);
      }
      const double kept = level.signal / next.signal;
      const double beta = 1 - (kept * kept);
      const double narrowing = std::pow(next.noise / level.noise, 2);
      x = image * (next.signal * beta / (level.noise * level.noise)) + x * (kept * narrowing);
      if (times[i] > 0) {
        x = x + noise() * std::sqrt(narrowing * beta);
      }
    }
    return x;
  }

  [[nodiscard]] at::Tensor ddim(at::Tensor x) const {
    for (const double time : timesteps()) {
      x = transfer(x, predict(x, time), time, time - stride());
    }
    return x;
  }

  /// Takes DDIM's step on an Adams-Bashforth blend of the last outputs, after a first step by Heun's method.
  [[nodiscard]] at::Tensor pndm(at::Tensor x) const {
    constexpr std::array<std::array<double, 4>, 4> kBlends = {
        {{1}, {3. / 2, -1. / 2}, {23. / 12, -16. / 12, 5. / 12}, {55. / 24, -59. / 24, 37. / 24, -9. / 24}}};
    const std::vector<double> times = timesteps();
    std::vector<at::Tensor> outputs; // The latest comes first.
    for (std::size_t i = 0; i < times.size(); ++i) {
      outputs.insert(outputs.begin(), predict(x, times[i]));
      outputs.resize(std::min(outputs.size(), kBlends.size()));
      const std::array<double, 4>& weights = kBlends[outputs.size() - 1];
      at::Tensor blend = outputs[0] * weights[0];
      for (std::size_t j = 1; j < outputs.size(); ++j) {
        blend = blend + outputs[j] * weights[j];
      }
      const at::Tensor start = std::exchange(x, transfer(x, blend, times[i], times[i] - stride()));
      if (i == 0 && times.size() > 1) {
        x = transfer(start, (blend + predict(x, times[1])) / 2, times[1] + stride(), times[1]);
      }
    }
    return x;
  }

 private:
  [[nodiscard]] at::Tensor predict(const at::Tensor& x, double timestep) const {
    return model_(x, x.new_full({x.size(0)}, timestep)).to(at::kFloat);
  }

  [[nodiscard]] at::Tensor image_in(const at::Tensor& x, const at::Tensor& output, const Level& level) const {
    return schedule_.prediction() == Prediction::Epsilon ? (x - output * level.noise) / level.signal
                                                         : x * level.signal - output * level.noise;
  }

  [[nodiscard]] at::Tensor noise_in(const at::Tensor& x, const at::Tensor& output, const Level& level) const {
    return schedule_.prediction() == Prediction::Epsilon ? output : output * level.signal + x * level.noise;
  }

  /// Moves the image and the noise that `output` sees in `x` to another timestep.
  [[nodiscard]] at::Tensor transfer(const at::Tensor& x, const at::Tensor& output, double from, double to) const {
    const Level level = level_at(from);
    const Level next = to < 0 && settings_.set_alpha_to_one ? Level(1) : level_at(std::max(to, 0.0));
    return image_in(x, output, level) * next.signal + noise_in(x, output, level) * next.noise;
  }

  /// Gives UniPC's weights for the slope that a step was taken with, and for the change that was then found over it.
  [[nodiscard]] static std::pair<double, double> corrector_weights(double step, double step_before) {
    const double decay = std::expm1(-step);
    const double first = (decay / -step) - 1;
    const double second = (first / -step) - 0.5;
    const double of_slope = (first - (2 * second)) / decay / (1 + (step_before / step));
    return {of_slope, (first / decay) - of_slope};
  }

  [[nodiscard]] double stride() const {
    const std::int64_t whole = schedule_.timesteps() / steps_;
    return static_cast<double>(whole);
  }

  [[nodiscard]] Level level_at(double timestep) const {
    return Level(schedule_.alpha_bar(static_cast<std::int64_t>(timestep)));
  }

  /// Lists the timesteps from the noisiest down. Only Euler's may be fractions. Halves round to even, as in NumPy.
  [[nodiscard]] std::vector<double> timesteps() const {
    const auto total = static_cast<double>(schedule_.timesteps());
    // The multistep solvers lay out one point more, and leave out the cleanest.
    const std::int64_t points = steps_ + (is_multistep(kind_) ? 1 : 0);
    std::vector<double> times;
    for (std::int64_t i = 0; i < steps_; ++i) {
      const std::int64_t point = points - 1 - i;
      if (settings_.timestep_spacing == "leading") {
        const std::int64_t time = (point * (schedule_.timesteps() / points)) + settings_.steps_offset;
        times.push_back(static_cast<double>(time));
      } else if (settings_.timestep_spacing == "trailing") {
        const double gap = total - (total - (total / static_cast<double>(steps_)));
        times.push_back(std::nearbyint(total - (static_cast<double>(i) * gap)) - 1);
      } else {
        const double gap = (total - 1) / static_cast<double>(std::max<std::int64_t>(points - 1, 1));
        const double time = std::min(static_cast<double>(point) * gap, total - 1);
        times.push_back(kind_ == SamplerKind::Euler ? time : std::nearbyint(time));
      }
    }
    return times;
  }

  /// Gives a stop for each step, and then the clean image.
  [[nodiscard]] std::vector<Stop> stops() const {
    constexpr double kLeastAlphaBar = 0x1p-24; // Keeps the last sigma finite under zero terminal SNR.
    std::vector<double> sigmas;
    for (std::int64_t t = 0; t < schedule_.timesteps(); ++t) {
      const double alpha_bar = schedule_.alpha_bar(t) == 0 ? kLeastAlphaBar : schedule_.alpha_bar(t);
      sigmas.push_back(std::sqrt((1 - alpha_bar) / alpha_bar));
    }
    const auto sigma_at = [&](double time) {
      const std::size_t below = std::min(static_cast<std::size_t>(time), sigmas.size() - 2);
      return std::lerp(sigmas[below], sigmas[below + 1], time - static_cast<double>(below));
    };
    const std::vector<double> times = timesteps();
    std::vector<Stop> way;
    if (!settings_.use_karras_sigmas) {
      for (const double time : times) {
        way.push_back({time, Level::of_sigma(sigma_at(time))});
      }
    } else if (kind_ == SamplerKind::Euler) {
      way = karras_stops(sigmas, sigma_at(times.front()), sigma_at(times.back()));
    } else {
      way = karras_stops(sigmas, sigmas.back(), sigmas.front());
    }
    way.push_back({0, Level(1)});
    return way;
  }

  /// Spaces the stops evenly in the seventh root of sigma. `sigmas` are those of training's timesteps.
  [[nodiscard]] std::vector<Stop> karras_stops(const std::vector<double>& sigmas, double most, double least) const {
    constexpr double kRho = 7;
    std::vector<Stop> way;
    for (std::int64_t i = 0; i < steps_; ++i) {
      const double place = static_cast<double>(i) / static_cast<double>(std::max<std::int64_t>(steps_ - 1, 1));
      const double sigma = std::pow(std::lerp(std::pow(most, 1 / kRho), std::pow(least, 1 / kRho), place), kRho);
      const auto above = std::upper_bound(sigmas.begin() + 1, sigmas.end() - 1, sigma);
      const double fraction = std::log(sigma / above[-1]) / std::log(*above / above[-1]);
      const double time = static_cast<double>(above - sigmas.begin() - 1) + std::clamp(fraction, 0.0, 1.0);
      way.push_back({kind_ == SamplerKind::Euler ? time : std::nearbyint(time), Level::of_sigma(sigma)});
    }
    return way;
  }

  const NoiseSchedule& schedule_;
  SamplerKind kind_;
  const Sampler::Settings& settings_;
  const Denoiser& model_;
  std::int64_t steps_;
};

} // namespace

std::optional<SamplerKind> find_sampler(const std::string& class_name) {
  for (const auto& [name, kind] : kClasses) {
    if (name == class_name) {
      return kind;
    }
  }
  return std::nullopt;
}

std::string scheduler_class(const ConfigSource& source) {
  std::string name;
  ConfigFile(source, kFile).read({{"_class_name", &name}});
  return name;
}

Sampler::Sampler(const ConfigSource& source, SamplerKind kind)
    : schedule_(source),
      kind_(kind),
      settings_{.timestep_spacing = steps_in_sigmas(kind) ? "linspace" : "leading",
                .set_alpha_to_one = kind == SamplerKind::Ddim} {
  const ConfigFile config(source, kFile);
  refuse_unsupported(config, kind);
  config.read({{"timestep_spacing", &settings_.timestep_spacing},
               {"steps_offset", &settings_.steps_offset},
               {"use_karras_sigmas", &settings_.use_karras_sigmas},
               {"set_alpha_to_one", &settings_.set_alpha_to_one},
               {"clip_sample", &settings_.clip_sample},
               {"clip_sample_range", &settings_.clip_sample_range}});
  config.checks().require(settings_.steps_offset == 0 || settings_.steps_offset == 1, "steps_offset", "must be 0 or 1");
}

void Sampler::check_steps(std::int64_t steps) const {
  // With more, two steps would share a timestep, or the first would lie past the last one that there is.
  const std::int64_t most = schedule_.timesteps() - 1 - (is_multistep(kind_) ? settings_.steps_offset : 0);
  if (steps < 1 || steps > most) {
    throw InputError(
        c10::str("cannot sample in ", steps, " steps: this model's schedule allows from 1 to ", most, "."));
  }
}

at::Tensor Sampler::sample(const Denoiser& model, const NoiseSource& noise, std::int64_t steps) const {
  check_steps(steps);
  const Run run(schedule_, kind_, settings_, model, steps);
  if (kind_ == SamplerKind::Ddpm) {
    return run.ddpm(noise);
  }
  const at::Tensor start = noise().to(at::kFloat);
  if (is_multistep(kind_)) {
    return run.multistep(start);
  }
  if (kind_ == SamplerKind::Euler) {
    return run.euler(start);
  }
  return kind_ == SamplerKind::Pndm ? run.pndm(start) : run.ddim(start);
}

} // namespace dt::diffusion
