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

/// Holds the sides that an aspect-ratio bucket may have.
struct BucketOptions {
  int step = 0;
  int least = 0;
  int most = 0;
};

/// This says how images are cut to the size of a step.
struct CropOptions {
  bool centred = false;
  bool flips = false;
  /// Without them, every image becomes a square.
  std::optional<BucketOptions> buckets;
};

struct InstanceOptions {
  /// Without it, `folder` holds the images.
  std::optional<DatasetOptions> dataset;
  FolderOptions folder;
  /// For an image with no other caption, its file's name is tried first if `captions_from_names`, and then `prompt`.
  bool captions_from_names = false;
  std::optional<std::string> prompt;
  bool alpha_mask = false;
  std::size_t repeats = 1;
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

/// These settings say when single files are written while training goes on.
struct ExportOptions {
  std::int64_t first_step = 0;
  std::int64_t interval = 0;
  std::filesystem::path folder;
};

struct DreamBoothOptions {
  InstanceOptions instances;
  CropOptions crop;
  std::optional<PriorOptions> prior;

  /// Without it the whole denoiser learns. With no targets, those are the family's.
  std::optional<diffusion::LoraOptions> lora;
  TextTrainingOptions text;

  diffusion::SamplerKind sampler = diffusion::SamplerKind::DpmSolver;
  /// A LoRA for FLUX is saved in the run's type unless this is set.
  bool saved_dtype_chosen = false;
  bool kohya_format = false;
  bool save_text_encoder = true;
  std::optional<ExportOptions> exports;
};

[[nodiscard]] boost::program_options::options_description describe_dreambooth_flags();

/// Opens no file.
[[nodiscard]] DreamBoothOptions read_dreambooth_options(Flags& flags, DiffusionOptions& shared);

} // namespace dt::examples
