#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "examples/diffusion/samplers/noise_schedule.h"

namespace dt::diffusion {

enum class SamplerKind : std::uint8_t { UniPc, DpmSolver, Ddpm, Pndm, Ddim, Euler };

/// Finds a sampler by the name of diffusers' class, such as "DPMSolverMultistepScheduler". Gives nothing if dt has none
/// such.
[[nodiscard]] std::optional<SamplerKind> find_sampler(const std::string& class_name);
/// Gives the class that the source's scheduler_config.json names: the one that the pipeline draws with by default.
[[nodiscard]] std::string scheduler_class(const ConfigSource& source);

/// Gives the model's prediction, guidance included, in any type. It gets latents and their timesteps, [batch], in fp32.
using Denoiser = std::function<at::Tensor(const at::Tensor& latents, const at::Tensor& timesteps)>;
/// Gives the next standard normal draw in the latents' shape, on their device.
using NoiseSource = std::function<at::Tensor()>;

/// Draws as `Class.from_config(pipeline.scheduler.config)` does in diffusers: the file's settings hold, and the class's
/// defaults where it has none.
class Sampler {
 public:
  /// Reads the source's scheduler_config.json. Throws InputError, naming the field, for a setting that is not
  /// supported.
  Sampler(const ConfigSource& source, SamplerKind kind);

  /// Throws InputError if the schedule has too few timesteps for so many steps.
  void check_steps(std::int64_t steps) const;

  /// Gives clean latents in fp32, still normalised. Calls `noise` once to start, and for DDPM once more in each step.
  /// Rows do not affect each other, and nothing waits for the device.
  [[nodiscard]] at::Tensor sample(const Denoiser& model, const NoiseSource& noise, std::int64_t steps) const;

  /// Holds what scheduler_config.json says of sampling.
  struct Settings {
    std::string timestep_spacing;
    std::int64_t steps_offset = 0;
    bool use_karras_sigmas = false;
    bool set_alpha_to_one = false;
    bool clip_sample = true;
    double clip_sample_range = 1;
  };

 private:
  NoiseSchedule schedule_;
  SamplerKind kind_;
  Settings settings_;
};

} // namespace dt::diffusion
