#include "examples/train_controlnet/options.h"

#include <fmt/format.h>

#include <algorithm>

#include "dt/errors.h"
#include "examples/training/kohya_flags.h"

namespace dt::examples {
namespace {

/// Each record has the target, and then the condition.
void read_pairs(Flags& flags, SampleOptions& samples) {
  std::vector<std::string> sources = {"jsonl_for_train", "train_data_dir", "dataset_name"};
  std::erase_if(sources, [&](const std::string& name) { return !flags.has(name); });
  if (sources.empty()) {
    throw InputError(
        "there is nothing to train on. Name the data with --dataset_name, --train_data_dir or --jsonl_for_train.");
  }
  if (sources.size() > 1) {
    Flags::refuse(sources[0], "and --" + sources[1] + " both name the data. Leave one out.");
  }
  samples.most = flags.integer_if_set("max_train_samples", 1);
  if (!flags.has("conditioning_data_dir")) {
    samples.dataset = read_dataset_options(flags, sources[0]);
    samples.dataset->image_columns.push_back(read_column(flags, "conditioning_image_column"));
    return;
  }
  if (sources[0] != "train_data_dir") {
    Flags::refuse("conditioning_data_dir", "goes with --train_data_dir. A table names its own conditioning images.");
  }
  flags.unneeded({"image_column", "conditioning_image_column", "caption_column"}, "folders of images have no columns");
  samples.folder = read_folder_options(flags, "train_data_dir", {CaptionSource::Files});
  samples.folder.overlay = Content::Colour;
  samples.folder.overlay_folder = flags.path("conditioning_data_dir");
}

std::vector<ValidationCase> read_validation(const Flags& flags, const std::vector<std::string>& prompts) {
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
      .text("conditioning_data_dir", "DIR", nullptr, "or that folder's conditioning images, named as its images are")
      .text("conditioning_image_column", "NAME", "conditioning_image", "the column of the conditioning images")
      .integer("max_train_samples", {}, "train on only this many samples, chosen by the seed")
      .integer("crops_coords_top_left_h", 0, "SDXL: the top of the crop that the model is told")
      .integer("crops_coords_top_left_w", 0, "SDXL: the left of the crop that the model is told")
      .add_to(all);
  caption_flags()
      .text("caption_column", "NAME", "text", "the column of the captions")
      .number("proportion_empty_prompts", 0, "the same as --caption_dropout_rate")
      .add_to(all);
  result_flags().add_to(all);
  describe_training_flags(all);
  describe_objective_flags("logit_normal", all);
  validation_flags()
      .texts("validation_image", "FILE...", "the prompts' conditioning images: as many, or one for all")
      .add_to(all);
  describe_foreign_flags(ForeignFlags::Shared, all);
  describe_kohya_flags(ForeignFlags::Shared, all);
  return all;
}

ControlNetOptions read_controlnet_options(Flags& flags, DiffusionOptions& shared) {
  read_pairs(flags, shared.samples);
  if (flags.given("proportion_empty_prompts")) {
    if (flags.given("caption_dropout_rate")) {
      Flags::refuse("proportion_empty_prompts", "is another name for --caption_dropout_rate. Leave one out.");
    }
    shared.captions.dropout = flags.number("proportion_empty_prompts", 0, 1);
  }
  ControlNetOptions options{.double_layers = flags.integer("num_double_layers", 0),
                            .single_layers = flags.integer("num_single_layers", 0),
                            .crop_top = static_cast<int>(flags.integer("crops_coords_top_left_h", 0)),
                            .crop_left = static_cast<int>(flags.integer("crops_coords_top_left_w", 0)),
                            .validation = read_validation(flags, shared.validation_prompts)};
  if (shared.saved_dtype != at::kFloat) {
    options.saved_variant = flags.text("save_weight_dtype");
  }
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
