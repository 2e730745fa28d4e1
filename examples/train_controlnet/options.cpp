#include "examples/train_controlnet/options.h"

#include <fmt/format.h>

#include <algorithm>

#include "dt/errors.h"
#include "examples/training/foreign_flags.h"

namespace dt::examples {
namespace {

DatasetOptions read_pairs(const Flags& flags) {
  std::vector<std::string> sources = {"jsonl_for_train", "train_data_dir", "dataset_name"};
  std::erase_if(sources, [&](const std::string& name) { return !flags.has(name); });
  if (sources.empty()) {
    throw InputError(
        "there is nothing to train on. Name the data with --dataset_name, --train_data_dir or --jsonl_for_train.");
  }
  if (sources.size() > 1) {
    Flags::refuse(sources[0], "and --" + sources[1] + " both name the data. Leave one out.");
  }
  DatasetOptions dataset = read_dataset_options(flags, sources[0]);
  dataset.image_columns.push_back(read_column(flags, "conditioning_image_column"));
  return dataset;
}

std::vector<ValidationCase> read_validation(const Flags& flags) {
  const auto prompts = flags.texts("validation_prompt");
  const auto images = flags.texts("validation_image");
  const auto [fewer, more] = std::minmax({prompts.size(), images.size()});
  if (fewer != more && fewer != 1) {
    Flags::refuse("validation_prompt", fmt::format("and --validation_image have {} and {} values. Give as many of "
                                                   "each, or one of either to go with all of the other.",
                                                   prompts.size(), images.size()));
  }
  std::vector<ValidationCase> cases(more);
  for (std::size_t i = 0; i < more; ++i) {
    cases[i] = {prompts[i % prompts.size()], images[i % images.size()]};
  }
  return cases;
}

/// Only the DreamBooth script weights its loss.
void drop_weighting(Flags& flags, TimestepDensity::Shape& shape) {
  using enum TimestepDensity::Shape;
  if (shape == SigmaSqrt || shape == Cosmap) {
    shape = Uniform;
    flags.note(fmt::format("--weighting_scheme {} is the same as none: diffusers' script weights no loss either.",
                           flags.text("weighting_scheme")));
  }
}

} // namespace

boost::program_options::options_description describe_controlnet_flags() {
  boost::program_options::options_description all;
  model_flags()
      .text("controlnet_model_name_or_path", "MODEL", nullptr, "a ControlNet to start from")
      .integer("num_double_layers", 4, "FLUX: double-stream blocks of a new ControlNet")
      .integer("num_single_layers", 4, "FLUX: single-stream blocks of a new ControlNet")
      .add_to(all);
  image_flags(FlagGroup("Data"))
      .text("jsonl_for_train", "FILE", nullptr, "one JSON object a line, with two image paths and a caption")
      .text("train_data_dir", "DIR", nullptr, "a folder of images with their metadata, or of parquet files")
      .text("conditioning_image_column", "NAME", "conditioning_image", "the column of the conditioning images")
      .text("caption_column", "NAME", "text", "the column of the captions")
      .integer("max_train_samples", {}, "train on only this many samples, chosen by the seed")
      .number("proportion_empty_prompts", 0, "the chance that a sample is shown without its caption")
      .integer("crops_coords_top_left_h", 0, "SDXL: the top of the crop that the model is told")
      .integer("crops_coords_top_left_w", 0, "SDXL: the left of the crop that the model is told")
      .add_to(all);
  result_flags().add_to(all);
  describe_training_flags(all);
  describe_objective_flags("logit_normal", all);
  validation_flags()
      .texts("validation_image", "FILE...", "the prompts' conditioning images: as many, or one for all")
      .add_to(all);
  describe_foreign_flags(ForeignFlags::Shared, all);
  return all;
}

ControlNetOptions read_controlnet_options(Flags& flags, DiffusionOptions& shared) {
  ControlNetOptions options{.double_layers = flags.integer("num_double_layers", 0),
                            .single_layers = flags.integer("num_single_layers", 0),
                            .dataset = read_pairs(flags),
                            .empty_prompt_share = flags.number("proportion_empty_prompts", 0, 1),
                            .crop_top = static_cast<int>(flags.integer("crops_coords_top_left_h", 0)),
                            .crop_left = static_cast<int>(flags.integer("crops_coords_top_left_w", 0)),
                            .validation = read_validation(flags)};
  if (shared.saved_dtype != at::kFloat) {
    options.saved_variant = flags.text("save_weight_dtype");
  }
  options.max_samples = flags.integer_if_set("max_train_samples", 1);
  if (flags.has("controlnet_model_name_or_path")) {
    flags.unneeded({"num_double_layers", "num_single_layers"}, "the ControlNet to start from has its own depth");
  }
  drop_weighting(flags, shared.objective.timesteps.shape);
  ModelCard& card = shared.training.services.card;
  card.kind = "ControlNet";
  card.tags = {"controlnet"};
  card.validation_prompts.clear();
  for (const ValidationCase& validation : options.validation) {
    card.validation_prompts.push_back(validation.prompt);
  }
  return options;
}

} // namespace dt::examples
