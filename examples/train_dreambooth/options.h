#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "examples/diffusion/models/lora.h"
#include "examples/diffusion/options.h"
#include "examples/diffusion/samplers/sampler.h"

namespace dt::examples {

/// This says how images are cut to the size of a step.
struct CropOptions {
  bool centred = false;
  bool flips = false;
};

struct PriorOptions {
  std::filesystem::path folder;
  std::string prompt;
  std::size_t count = 0;
  double weight = 1;
  /// Class images are made with these. The defaults are the run's type, and the steps of diffusers' pipeline.
  std::optional<at::ScalarType> dtype;
  std::optional<std::int64_t> sampling_steps;
};

/// This is the LoRA that training starts from.
struct LoraStart {
  std::filesystem::path file;
  /// Each says that no flag has chosen the value. The file's alpha is taken only with its rank.
  bool gives_rank = false;
  bool gives_alpha = false;
};

struct AddedToken {
  std::string token;
  /// This is the word that its embedding starts from.
  std::string initializer;
};

/// This says what learns of the text. The rates that are empty are the denoiser's.
struct TextTrainingOptions {
  bool encoder = false;
  std::optional<double> lr;
  std::optional<double> weight_decay;
  std::vector<AddedToken> tokens;
  std::optional<double> token_lr;
  /// This is the last step in which either learns.
  std::int64_t last_step = std::numeric_limits<std::int64_t>::max();
};

struct DreamBoothOptions {
  bool alpha_mask = false;
  bool masked_loss = false;
  CropOptions crop;
  std::optional<PriorOptions> prior;

  /// Without it the whole denoiser learns. With no targets, those are the family's.
  std::optional<diffusion::LoraOptions> lora;
  std::optional<LoraStart> start;
  TextTrainingOptions text;

  diffusion::SamplerKind sampler = diffusion::SamplerKind::DpmSolver;
  /// A LoRA for FLUX is saved in the run's type unless this is set.
  bool saved_dtype_chosen = false;
  bool kohya_format = false;
  bool save_text_encoder = true;
};

[[nodiscard]] boost::program_options::options_description describe_dreambooth_flags();

/// Opens no file.
[[nodiscard]] DreamBoothOptions read_dreambooth_options(Flags& flags, DiffusionOptions& shared);

} // namespace dt::examples
