#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "examples/data/dataset.h"
#include "examples/diffusion/files/source.h"
#include "examples/diffusion/flow.h"
#include "examples/images/resize.h"
#include "examples/training/options.h"

namespace dt::examples {

struct ObjectiveOptions {
  /// FLUX's.
  TimestepDensity timesteps;
  double guidance = 0;
  /// Stable Diffusion's.
  std::optional<double> snr_gamma;
  /// Scales one more normal for each image and channel, which is added to its noise.
  double noise_offset = 0;
};

struct TextOptions {
  /// Tokens for T5.
  std::int64_t t5_length = 0;
  /// Without it, all that CLIP takes.
  std::optional<std::int64_t> clip_length;
  /// Hides padding from CLIP.
  bool attention_mask = false;
};

/// The settings that train_controlnet and train_dreambooth share.
struct DiffusionOptions {
  TrainingOptions training;
  int resolution = 0;
  Filter filter = Filter::Lanczos;
  TextOptions text;
  ObjectiveOptions objective;
  /// Stores the frozen denoiser as fp8.
  bool fp8_base = false;
  at::ScalarType saved_dtype = at::kFloat;
  bool single_file = false;
  std::vector<std::string> validation_prompts;
  std::int64_t sampling_steps = 0;
};

/// Each adds the shared flags of one group, which a program then continues with its own.
void describe_model_flags(FlagGroup& group);
void describe_image_flags(FlagGroup& group);
void describe_result_flags(FlagGroup& group);
void describe_validation_flags(FlagGroup& group);
/// `weighting_scheme` is that flag's default.
void describe_objective_flags(const char* weighting_scheme, boost::program_options::options_description& all);

[[nodiscard]] ModelRequest read_model_request(const Flags& flags);

/// Opens no file. --seed must have a value.
[[nodiscard]] DiffusionOptions read_diffusion_options(Flags& flags);

/// Of the flags that other families have, refuses those that would change the result, and notes the rest.
void answer_for_family(FamilyKind family, Flags& flags);

/// The data set that the flag `source` names, with --image_column and --caption_column.
[[nodiscard]] DatasetOptions read_dataset_options(const Flags& flags, const std::string& source);
[[nodiscard]] Column read_column(const Flags& flags, const std::string& name, Content content = Content::Colour);

/// A choice among fp32, fp16 and bf16.
[[nodiscard]] at::ScalarType read_dtype(const Flags& flags, const std::string& name);

} // namespace dt::examples
