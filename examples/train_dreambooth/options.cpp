#include "examples/train_dreambooth/options.h"

#include <fmt/format.h>
#include <boost/algorithm/string/split.hpp>
#include <boost/algorithm/string/trim.hpp>

#include "dt/errors.h"
#include "examples/training/kohya_flags.h"

namespace dt::examples {
namespace {

namespace po = boost::program_options;

/// Refuses a flag that is given without the one that it belongs to.
void require(const Flags& flags, const std::string& name, const std::string& needed, const std::string& purpose) {
  if (flags.given(name) && !flags.has(needed)) {
    Flags::refuse(name, fmt::format("needs --{}, {}.", needed, purpose));
  }
}

DatasetOptions read_instance_dataset(Flags& flags) {
  DatasetOptions dataset = read_dataset_options(flags, "dataset_name");
  if (!flags.has("caption_column") && !flags.has("instance_prompt")) {
    throw InputError("the images have no captions. Give --instance_prompt, or name a --caption_column.");
  }
  if (flags.given("masked_loss")) {
    require(flags, "masked_loss", "conditioning_image_column", "the data set's column of masks");
    dataset.image_columns.push_back(read_column(flags, "conditioning_image_column", Content::Mask));
  }
  for (const char* name : {"external_captions", "image_captions_filename"}) {
    if (flags.given(name)) {
      Flags::refuse(name, "is for --instance_data_dir. A data set's captions come from its --caption_column.");
    }
  }
  flags.unneeded({"captions_dir", "conditioning_data_dir"}, "--dataset_name holds all the data");
  return dataset;
}

FolderOptions read_instance_folder(Flags& flags) {
  if (flags.has("caption_column")) {
    Flags::refuse("caption_column", "is for --dataset_name, which also takes a folder with a metadata.jsonl or .csv.");
  }
  flags.unneeded({"image_column", "conditioning_image_column"}, "only --dataset_name has columns");
  const bool from_names = flags.given("image_captions_filename");
  const bool from_files = flags.given("external_captions") || flags.has("caption_extension") ||
                          (!from_names && flags.text("instance_prompt").empty());
  std::vector<CaptionSource> captions;
  if (from_files) {
    captions.push_back(CaptionSource::Files);
  }
  if (from_names) {
    captions.push_back(CaptionSource::FileNames);
  }
  FolderOptions folder = read_folder_options(flags, "instance_data_dir", std::move(captions));
  if (!from_files) {
    flags.unneeded("captions_dir", "caption files are read only with --external_captions");
  } else if (flags.has("captions_dir")) {
    folder.captions_folder = flags.path("captions_dir");
  }
  if (flags.given("masked_loss")) {
    folder.overlay = Content::Mask;
    if (flags.has("conditioning_data_dir")) {
      folder.overlay_folder = flags.path("conditioning_data_dir");
    }
  }
  return folder;
}

void read_instances(Flags& flags, DiffusionOptions& shared) {
  if (flags.has("dataset_name") && flags.has("instance_data_dir")) {
    Flags::refuse("instance_data_dir", "and --dataset_name both name the images. Leave one out.");
  }
  if (flags.given("masked_loss") && flags.given("alpha_mask")) {
    Flags::refuse("masked_loss", "and --alpha_mask both say where the masks are. Leave one out.");
  }
  if (!flags.given("masked_loss")) {
    flags.unneeded({"conditioning_data_dir", "conditioning_image_column"}, "only --masked_loss reads it");
  }
  if (flags.has("dataset_name")) {
    shared.samples.dataset = read_instance_dataset(flags);
  } else if (flags.has("instance_data_dir")) {
    shared.samples.folder = read_instance_folder(flags);
  } else {
    throw InputError("there is nothing to train on. Name the images with --instance_data_dir or --dataset_name.");
  }
  if (flags.given("image_captions_filename")) { // A name may hold nothing but a number.
    shared.captions.prompt = shared.captions.prompt.value_or("");
  }
}

std::optional<PriorOptions> read_prior(Flags& flags) {
  if (!flags.given("with_prior_preservation")) {
    flags.unneeded(
        {"class_data_dir", "class_prompt", "num_class_images", "prior_loss_weight", "prior_generation_precision"},
        "there is no --with_prior_preservation");
    return std::nullopt;
  }
  require(flags, "with_prior_preservation", "class_data_dir", "the folder that holds or gets the class images");
  require(flags, "with_prior_preservation", "class_prompt", R"(such as "a photo of a dog")");
  PriorOptions prior{.folder = flags.path("class_data_dir"),
                     .prompt = flags.text("class_prompt"),
                     .count = static_cast<std::size_t>(flags.integer("num_class_images", 1, 1'000'000)),
                     .weight = flags.number("prior_loss_weight", 0)};
  if (flags.has("prior_generation_precision")) {
    prior.dtype =
        flags.text("prior_generation_precision") == "no" ? at::kFloat : read_dtype(flags, "prior_generation_precision");
  }
  if (flags.given("validation_inference_steps")) {
    prior.sampling_steps = flags.integer("validation_inference_steps", 1);
  }
  return prior;
}

std::vector<std::string> read_lora_layers(const Flags& flags) {
  std::vector<std::string> layers;
  boost::algorithm::split(layers, flags.text("lora_layers"), [](char letter) { return letter == ','; });
  for (std::string& layer : layers) {
    boost::algorithm::trim(layer);
  }
  std::erase(layers, "");
  if (layers.empty() && flags.given("lora_layers")) {
    Flags::refuse("lora_layers", R"(names no layer. Give a list such as "to_q,to_v", or leave it out.)");
  }
  return layers;
}

std::optional<diffusion::LoraOptions> read_lora(Flags& flags) {
  if (!flags.has("rank")) {
    for (const char* name :
         {"lora_alpha", "lora_dropout", "lora_layers", "use_dora", "output_kohya_format", "network_weights"}) {
      require(flags, name, "rank", "without which the whole model is trained, not a LoRA");
    }
    require(flags, "fp8_base", "rank", "since only a frozen model can be stored as fp8");
    flags.unneeded("upcast_before_saving", "--save_weight_dtype decides, and is fp32 unless given");
    return std::nullopt;
  }
  flags.unneeded("output_single_file", "a LoRA is one file already; --output_kohya_format gives it ComfyUI's keys");
  flags.unneeded("skip_save_text_encoder", "a LoRA holds only what was trained");
  const std::int64_t rank = flags.integer("rank", 1, 65536);
  diffusion::LoraOptions lora{.rank = rank,
                              .alpha = flags.number_if_set("lora_alpha").value_or(rank),
                              .dropout = flags.number("lora_dropout", 0),
                              .use_dora = flags.given("use_dora"),
                              .targets = read_lora_layers(flags)};
  if (lora.alpha <= 0) {
    Flags::refuse("lora_alpha", "must be above 0, or the LoRA would change nothing.");
  }
  if (!flags.given("lora_alpha") && lora.alpha < static_cast<double>(rank)) {
    flags.note(
        fmt::format("--lora_alpha is {} by default, which weakens a LoRA of this rank to {:.3g} of its strength. "
                    "Most pass --lora_alpha {}.",
                    lora.alpha, lora.alpha / static_cast<double>(rank), rank));
  }
  if (lora.dropout >= 1) {
    Flags::refuse("lora_dropout", "must be below 1.");
  }
  return lora;
}

std::vector<AddedToken> read_tokens(const Flags& flags) {
  require(flags, "placeholder_token", "initializer_token", R"(the word that it starts from, such as "dog")");
  require(flags, "initializer_token", "placeholder_token", R"(the new token, such as "<my-dog>")");
  const std::vector<std::string> names = flags.texts("placeholder_token");
  const std::vector<std::string> words = flags.texts("initializer_token");
  if (words.size() > 1 && words.size() != names.size()) {
    Flags::refuse("placeholder_token", fmt::format("and --initializer_token have {} and {} values. Give as many of "
                                                   "each, or one word for all tokens.",
                                                   names.size(), words.size()));
  }
  std::vector<AddedToken> tokens;
  for (const std::string& name : names) {
    tokens.push_back({name, words[tokens.size() % words.size()]});
  }
  return tokens;
}

TextTrainingOptions read_text_training(Flags& flags, const OptimizerOptions& optimizer) {
  TextTrainingOptions text{.encoder = flags.given("train_text_encoder") && !flags.given("train_only_unet"),
                           .tokens = read_tokens(flags),
                           .token_lr = flags.number("embedding_lr", 0)};
  text.lr = flags.number_if_set("text_encoder_lr", 0);
  text.weight_decay = flags.number_if_set("adam_weight_decay_text_encoder", 0);
  text.last_step = flags.integer_if_set("stop_text_encoder_training", 0).value_or(text.last_step);
  constexpr const char* kOneRate = "with Prodigy everything learns at --learning_rate";
  const bool one_rate = optimizer.rule == Prodigy::kRule;
  if (one_rate) {
    text.lr = text.token_lr = std::nullopt;
  }
  if (!text.encoder) {
    flags.unneeded("train_text_encoder", "--train_only_unet freezes it");
  }
  if (!text.encoder || one_rate) {
    flags.unneeded("text_encoder_lr", text.encoder ? kOneRate : "the text encoder is not trained");
  }
  if (text.tokens.empty() || one_rate) {
    flags.unneeded("embedding_lr", text.tokens.empty() ? "there is no --placeholder_token" : kOneRate);
  }
  if (!text.encoder && text.tokens.empty()) {
    flags.unneeded({"stop_text_encoder_training", "adam_weight_decay_text_encoder"}, "the text encoder is not trained");
  } else if (flags.given("skip_save_text_encoder") && !flags.has("rank")) {
    Flags::refuse("skip_save_text_encoder", "would throw away what the text encoder learns. Leave it out.");
  }
  return text;
}

diffusion::SamplerKind read_sampler(const Flags& flags) {
  const auto kind = diffusion::find_sampler(flags.text("validation_scheduler"));
  if (!kind) {
    Flags::refuse("validation_scheduler",
                  fmt::format(R"(cannot be "{}". Choose one of DPMSolverMultistepScheduler, DDPMScheduler, )"
                              "UniPCMultistepScheduler, DDIMScheduler, PNDMScheduler, EulerDiscreteScheduler.",
                              flags.text("validation_scheduler")));
  }
  return *kind;
}

void describe_data_flags(po::options_description& all) {
  FlagGroup data("Data");
  data.text("instance_data_dir", "DIR", nullptr, "a folder of images of the subject, or of subfolders such as 10_dog");
  image_flags(data)
      .toggle("center_crop", "crop the middle, not a random place")
      .toggle("random_flip", "mirror half of the draws")
      .toggle("masked_loss", "count the loss only where an image's mask is white")
      .text("conditioning_data_dir", "DIR", nullptr,
            "the masks, named as the images are, unless each lies beside its image")
      .text("conditioning_image_column", "NAME", nullptr, "or the data set's column of masks")
      .toggle("alpha_mask", "count the loss only where an image is opaque")
      .add_to(all);
  caption_flags()
      .text("caption_column", "NAME", nullptr, "the data set's column of captions")
      .toggle("external_captions", "read each image's caption from STEM.txt or STEM.caption")
      .text("captions_dir", "DIR", nullptr, "where those are, if not beside the images")
      .toggle("image_captions_filename", "take each image's caption from its file's name")
      .add_to(all);
  FlagGroup("Prior preservation")
      .toggle("with_prior_preservation", "train on a class image beside each image")
      .text("class_data_dir", "DIR", nullptr, "the class images; the model draws those that are missing")
      .text("class_prompt", "TEXT", nullptr, "their caption")
      .integer("num_class_images", 100, "how many are used")
      .number("prior_loss_weight", 1, "the weight of their loss")
      .text("prior_generation_precision", "TYPE", nullptr, "fp32, fp16 or bf16 to draw them in; by default the run's")
      .add_to(all);
}

void describe_learning_flags(po::options_description& all) {
  FlagGroup("LoRA")
      .integer("rank", {}, "train a LoRA of this rank, not the whole model")
      .number("lora_alpha", {}, "its change is scaled by alpha / rank; with no value, the rank")
      .number("lora_dropout", 0, "dropout of its inputs")
      .text("lora_layers", "LIST", nullptr, "the ends of the denoiser's layers' names, with commas between")
      .toggle("use_dora", "also train the length of each changed row")
      .text("network_weights", "FILE", nullptr, "a LoRA to start from; with no --rank, its rank and alpha are taken")
      .add_to(all);
  FlagGroup("Text encoder")
      .toggle("train_text_encoder", "train CLIP too, whole or by a LoRA as the denoiser")
      .number("text_encoder_lr", {}, "its peak learning rate; with no value, --learning_rate")
      .number("adam_weight_decay_text_encoder", {}, "its weight decay; with no value, --adam_weight_decay")
      .integer("stop_text_encoder_training", {}, "the last step in which it and the added tokens learn")
      .toggle("train_only_unet", "freeze CLIP, taking <output_dir>/text_encoder_trained if that exists")
      .texts("placeholder_token", "TOKEN...", "tokens to add to CLIP and learn")
      .texts("initializer_token", "WORD...", "the words that they start from: as many, or one for all")
      .number("embedding_lr", 5e-4, "their peak learning rate")
      .toggle("text_encoder_use_attention_mask", "hide the padding from CLIP")
      .add_to(all);
}

} // namespace

po::options_description describe_dreambooth_flags() {
  po::options_description all;
  model_flags().add_to(all);
  describe_data_flags(all);
  describe_learning_flags(all);
  result_flags()
      .toggle("output_kohya_format", "also write the LoRA with kohya's keys, for ComfyUI")
      .toggle("upcast_before_saving", "save a LoRA for FLUX in fp32, not in the run's type")
      .toggle("skip_save_text_encoder", "leave the frozen text encoders out of the saved pipeline")
      .add_to(all);
  describe_training_flags(all);
  describe_objective_flags("none", all);
  validation_flags()
      .text("validation_scheduler", "CLASS", "DPMSolverMultistepScheduler", "Stable Diffusion: the sampler")
      .add_to(all);
  describe_foreign_flags(ForeignFlags::DreamBooth, all);
  describe_kohya_flags(ForeignFlags::DreamBooth, all);
  return all;
}

DreamBoothOptions read_dreambooth_options(Flags& flags, DiffusionOptions& shared) {
  read_instances(flags, shared);
  DreamBoothOptions options{
      .alpha_mask = flags.given("alpha_mask"),
      .masked_loss = flags.given("masked_loss"),
      .crop = {.centred = flags.given("center_crop"), .flips = flags.given("random_flip")},
      .prior = read_prior(flags),
      .lora = read_lora(flags),
      .text = read_text_training(flags, shared.training.optimizer),
      .sampler = read_sampler(flags),
      .saved_dtype_chosen = flags.given("save_weight_dtype") || flags.given("upcast_before_saving"),
      .kohya_format = flags.given("output_kohya_format") || flags.has("output_name"),
      .save_text_encoder = !flags.given("skip_save_text_encoder")};
  if (flags.has("network_weights")) {
    options.start = {flags.path("network_weights"), !flags.given("rank"), !flags.given("lora_alpha")};
  }
  if (flags.given("save_weight_dtype")) {
    flags.unneeded("upcast_before_saving", "--save_weight_dtype decides");
  }
  if (shared.validation_prompts.empty()) {
    flags.unneeded("validation_scheduler", "there is no --validation_prompt");
  }
  shared.text.attention_mask = flags.given("text_encoder_use_attention_mask");
  ModelCard& card = shared.training.services.card;
  card.kind = options.lora ? "DreamBooth LoRA" : "DreamBooth";
  card.instance_prompt = flags.text("instance_prompt");
  card.tags = {"dreambooth"};
  if (options.lora) {
    card.tags.emplace_back("lora");
  }
  return options;
}

} // namespace dt::examples
