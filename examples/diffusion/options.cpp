#include "examples/diffusion/options.h"

#include <boost/algorithm/string/split.hpp>

#include <charconv>

#include "base/files.h"
#include "base/text.h"

namespace dt::examples {
namespace {

// This is what diffusers' --offset_noise adds.
constexpr double kOffsetNoise = 0.1;

TimestepDensity read_timesteps(Flags& flags) {
  using enum TimestepDensity::Shape;
  const TimestepDensity density{
      .shape = flags.choice<TimestepDensity::Shape>("weighting_scheme", {{"logit_normal", LogitNormal},
                                                                         {"mode", Mode},
                                                                         {"none", Uniform},
                                                                         {"sigma_sqrt", SigmaSqrt},
                                                                         {"cosmap", Cosmap}}),
      .logit_mean = flags.number("logit_mean"),
      .logit_std = flags.number("logit_std", 0),
      .mode_scale = flags.number("mode_scale")};
  if (density.shape != LogitNormal) {
    flags.unneeded({"logit_mean", "logit_std"}, "only --weighting_scheme logit_normal reads it");
  }
  if (density.shape != Mode) {
    flags.unneeded("mode_scale", "only --weighting_scheme mode reads it");
  }
  return density;
}

ObjectiveOptions read_objective(Flags& flags) {
  ObjectiveOptions objective{.timesteps = read_timesteps(flags),
                             .guidance = flags.number("guidance_scale"),
                             .snr_gamma = flags.number_if_set("snr_gamma"),
                             .noise_offset = flags.number("noise_offset", 0)};
  if (flags.given("noise_offset")) {
    flags.unneeded("offset_noise", "--noise_offset sets the offset");
  } else if (flags.given("offset_noise")) {
    objective.noise_offset = kOffsetNoise;
  }
  if (objective.snr_gamma.value_or(1) <= 0) {
    Flags::refuse("snr_gamma", "must be above 0, or no sample would count. 5 is usual.");
  }
  return objective;
}

Colour read_background(const Flags& flags) {
  const std::map<std::string, std::string> named = {{"white", "ffffff"}, {"black", "000000"}, {"gray", "808080"},
                                                    {"grey", "808080"},  {"red", "ff0000"},   {"green", "008000"},
                                                    {"blue", "0000ff"}};
  const std::string given = lower_case(flags.text("background_color"));
  const std::string text = named.contains(given) ? named.at(given) : given.substr(given.starts_with('#') ? 1 : 0);
  const bool decimal = text.find(',') != std::string::npos;
  std::vector<std::string> levels;
  boost::algorithm::split(levels, text, [](char letter) { return letter == ','; });
  if (!decimal && text.size() == 6) {
    levels = {text.substr(0, 2), text.substr(2, 2), text.substr(4)};
  }
  Colour colour{};
  for (std::size_t i = 0; i < colour.size(); ++i) {
    const std::string_view level = levels.size() == colour.size() ? trimmed(levels[i]) : "";
    const auto [end, error] =
        std::from_chars(level.data(), level.data() + level.size(), colour.at(i), decimal ? 10 : 16);
    if (error != std::errc() || end != level.data() + level.size()) {
      Flags::refuse("background_color", "cannot be \"" + flags.text("background_color") +
                                            R"(". Give white, black or gray, or levels as in "#ff8000" or 255,128,0.)");
    }
  }
  return colour;
}

std::string read_output_name(const Flags& flags) {
  std::string name = flags.text("output_name");
  name.resize(name.ends_with(".safetensors") ? name.rfind('.') : name.size());
  const bool taken = name == "pytorch_lora_weights" || name.starts_with("diffusion_pytorch_model") ||
                     name.starts_with("learned_embeds");
  if (flags.has("output_name") && (name.empty() || name[0] == '.' || name.find('/') != std::string::npos || taken)) {
    Flags::refuse("output_name",
                  "must be a plain name, such as my-dog, and not that of one of diffusers' files. "
                  "--output_dir chooses the folder.");
  }
  return name;
}

} // namespace

FlagGroup model_flags() {
  return FlagGroup("Model")
      .text("pretrained_model_name_or_path", "MODEL", nullptr,
            "FLUX, SD 1, SD 2 or SDXL: a diffusers folder, a .safetensors file or a Hub id")
      .text("pretrained_config_name_or_path", "MODEL", nullptr, "the pipeline that gives a single file what it lacks")
      .text("pretrained_vae_model_name_or_path", "MODEL", nullptr, "a VAE in place of the model's")
      .text("clip_l", "FILE", nullptr, "a first text encoder in place of the model's")
      .text("clip_g", "FILE", nullptr, "SDXL: the second")
      .text("t5xxl", "FILE", nullptr, "FLUX: the second")
      .text("ae", "FILE", nullptr, "the same as --pretrained_vae_model_name_or_path")
      .text("tokenizer_name", "MODEL", nullptr, "a CLIP tokenizer in place of the model's, or all for a single file")
      .text("revision", "NAME", nullptr, "the branch, tag or commit of a model on the Hub")
      .text("variant", "WORD", nullptr, "prefer the model's weight files of this variant, such as fp16")
      .text("prediction_type", "NAME", nullptr, "epsilon or v_prediction, in place of what the model's files say")
      .toggle("fp8_base", "store the frozen denoiser's weights as fp8, which changes them")
      .toggle("gradient_checkpointing", "recompute activations, in frozen models too");
}

FlagGroup result_flags() {
  return export_flags(
      FlagGroup("Result")
          .text("output_dir", "DIR", nullptr, "where the result, metrics and images go")
          .text("output_name", "NAME", nullptr, "also write NAME.safetensors for ComfyUI, and name exports after it")
          .text("save_weight_dtype", "TYPE", "fp32", "fp32, fp16 or bf16")
          .toggle("output_single_file", "also write the result as one file with the original's keys"));
}

FlagGroup validation_flags() {
  return FlagGroup("Validation")
      .texts("validation_prompt", "TEXT...", "prompts to draw images of")
      .text("validation_negative_prompt", "TEXT", nullptr, "Stable Diffusion: what those images are steered away from")
      .integer("validation_steps", 100, "validate every so many steps, and after the last")
      .integer("validation_epochs", {}, "or after the first epoch, and every so many after it")
      .integer("num_validation_images", {}, "images for each prompt")
      .integer("validation_inference_steps", {}, "sampling steps of an image")
      .number("validation_split", 0, "hold this share of the images out, and measure their loss at fixed noise")
      .integer("validation_seed", {}, "chooses those images and their noise; with no value, --seed")
      .integer("validate_every_n_epochs", 1, "measure that loss every so many epochs, and after the last step")
      .integer("validate_every_n_steps", {}, "or every so many steps");
}

void describe_objective_flags(const char* weighting_scheme, boost::program_options::options_description& all) {
  FlagGroup("Objective")
      .number("noise_offset", 0, "add so much of one normal for each image and channel to the noise")
      .toggle("offset_noise", "the same as --noise_offset 0.1")
      .number("snr_gamma", {}, "Stable Diffusion: weight the loss by min-SNR, such as 5")
      .number("guidance_scale", 3.5, "FLUX: the guidance that the model is told in training")
      .text("weighting_scheme", "NAME", weighting_scheme, "FLUX: logit_normal, mode, none, sigma_sqrt or cosmap")
      .number("logit_mean", 0, "the mean of logit_normal; lower means more noise")
      .number("logit_std", 1, "the spread of logit_normal")
      .number("mode_scale", 1.29, "the scale of mode")
      .add_to(all);
}

ModelRequest read_model_request(Flags& flags) {
  if (!flags.has("pretrained_model_name_or_path")) {
    Flags::refuse("pretrained_model_name_or_path", "is missing. Name a folder, a .safetensors file or a Hub id.");
  }
  ModelRequest request{.model = flags.path("pretrained_model_name_or_path"),
                       .config = flags.path("pretrained_config_name_or_path"),
                       .vae = flags.path("pretrained_vae_model_name_or_path"),
                       .controlnet = flags.path("controlnet_model_name_or_path"),
                       .tokenizer = flags.path("tokenizer_name"),
                       .clip_l = flags.path("clip_l"),
                       .clip_g = flags.path("clip_g"),
                       .t5xxl = flags.path("t5xxl"),
                       .ae = flags.path("ae"),
                       .variant = flags.text("variant"),
                       .hub = read_hub_options(flags)};
  if (flags.has("prediction_type")) {
    request.prediction_type =
        flags.choice<std::string>("prediction_type", {{"epsilon", "epsilon"}, {"v_prediction", "v_prediction"}});
  }
  // The fast-DreamBooth notebook leaves the result of its first phase there.
  if (const auto trained = flags.path("output_dir") / "text_encoder_trained";
      flags.given("train_only_unet") && is_folder(trained)) {
    request.text_encoder = trained;
    flags.note("the text encoder is " + trained.string() + ".");
  }
  return request;
}

DiffusionOptions read_diffusion_options(Flags& flags) {
  DiffusionOptions options{.training = read_training_options(flags),
                           .resolution = read_resolution(flags),
                           .filter = flags.choice("image_interpolation_mode", filters_by_name()),
                           .background = read_background(flags),
                           .buckets = read_buckets(flags, read_resolution(flags)),
                           .samples = read_sample_options(flags),
                           .captions = read_caption_options(flags),
                           .text = {.t5_length = flags.integer("max_sequence_length", 1, 512),
                                    .clip_length = flags.integer_if_set("tokenizer_max_length", 2),
                                    .skipped_clip_layers = flags.integer("clip_skip", 1) - 1},
                           .objective = read_objective(flags),
                           .fp8_base = flags.given("fp8_base"),
                           .saved_dtype = read_dtype(flags, "save_weight_dtype"),
                           .single_file = flags.given("output_single_file") || flags.has("output_name"),
                           .output_name = read_output_name(flags),
                           .validation_prompts = flags.texts("validation_prompt"),
                           .sampling_steps = flags.integer("validation_inference_steps", 1)};
  for (std::string& prompt : options.validation_prompts) {
    prompt = with_trigger(prompt, options.captions);
  }
  if (flags.has("validation_negative_prompt") && !options.validation_prompts.empty()) {
    options.negative_prompt = with_trigger(flags.text("validation_negative_prompt"), options.captions);
  }
  if (options.validation_prompts.empty()) {
    flags.unneeded({"validation_steps", "validation_epochs", "num_validation_images", "validation_negative_prompt"},
                   "there is no --validation_prompt");
    if (!flags.given("with_prior_preservation")) {
      flags.unneeded("validation_inference_steps", "there is no --validation_prompt");
    }
  }
  options.training.exports.name = options.output_name;
  ModelCard& card = options.training.services.card;
  card.base_model = flags.text("pretrained_model_name_or_path");
  card.validation_prompts = options.validation_prompts;
  return options;
}

at::ScalarType read_dtype(const Flags& flags, const std::string& name) {
  return flags.choice<at::ScalarType>(name, {{"fp32", at::kFloat}, {"fp16", at::kHalf}, {"bf16", at::kBFloat16}});
}

} // namespace dt::examples
