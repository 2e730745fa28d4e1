#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "examples/diffusion/data_flags.h"
#include "examples/diffusion/files/source.h"
#include "examples/diffusion/flow.h"
#include "examples/images/resize.h"
#include "examples/training/options.h"

namespace dt::examples {

struct ObjectiveOptions {
  /// FLUX reads these two.
  TimestepDensity timesteps;
  double guidance = 0;
  /// Stable Diffusion reads this.
  std::optional<double> snr_gamma;
  /// Scales one more normal for each image and channel, which is added to its noise.
  double noise_offset = 0;
};

struct TextOptions {
  /// T5 reads so many tokens.
  std::int64_t t5_length = 0;
  /// Without it, CLIP reads as many tokens as it can at once. More than that are read in chunks.
  std::optional<std::int64_t> clip_length;
  /// A denoiser that reads CLIP's last layer reads the one so many before it.
  std::int64_t skipped_clip_layers = 0;
  /// Hides padding from CLIP.
  bool attention_mask = false;
};

/// Holds the settings that train_controlnet and train_dreambooth share.
struct DiffusionOptions {
  TrainingOptions training;
  int resolution = 0;
  Filter filter = Filter::Lanczos;
  Colour background = kWhite;
  /// Without them, every image becomes a square.
  std::optional<BucketOptions> buckets;
  /// Each program adds the source of its samples.
  SampleOptions samples;
  CaptionOptions captions;
  TextOptions text;
  ObjectiveOptions objective;
  /// Stores the frozen denoiser as fp8.
  bool fp8_base = false;
  at::ScalarType saved_dtype = at::kFloat;
  bool single_file = false;
  /// If set, it names the result's file for ComfyUI.
  std::string output_name;
  std::vector<std::string> validation_prompts;
  std::optional<std::string> negative_prompt;
  std::int64_t sampling_steps = 0;

  [[nodiscard]] std::string comfy_file(const char* unnamed) const {
    return output_name.empty() ? unnamed : output_name + ".safetensors";
  }
};

// Each gives a group of shared flags, which a program then continues with its own.
[[nodiscard]] FlagGroup model_flags();
[[nodiscard]] FlagGroup result_flags();
[[nodiscard]] FlagGroup validation_flags();

/// `weighting_scheme` is that flag's default.
void describe_objective_flags(const char* weighting_scheme, boost::program_options::options_description& all);

[[nodiscard]] ModelRequest read_model_request(Flags& flags);

/// Opens no file. --seed must have a value.
[[nodiscard]] DiffusionOptions read_diffusion_options(Flags& flags);

/// Reads a choice among fp32, fp16 and bf16.
[[nodiscard]] at::ScalarType read_dtype(const Flags& flags, const std::string& name);

} // namespace dt::examples
