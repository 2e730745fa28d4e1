#include "examples/diffusion/files/single_file.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include "dt/errors.h"
#include "examples/diffusion/files/layout.h"

namespace dt::examples {
namespace {

using nlohmann::json;

constexpr std::int64_t kClipHeadWidth = 64;
constexpr std::string_view kClipStart = "text_model.";

/// Gives a part's tensors without their prefix, and with the spellings of other programs made the usual ones.
Weights tensors_at(const Weights& file, const Location& location) {
  Weights tensors;
  for (const std::string& full : file.names()) {
    if (!full.starts_with(location.prefix)) {
      continue;
    }
    std::string key = full.substr(location.prefix.size());
    StoredTensor tensor = file.at(full);
    if (key.ends_with("query_norm.weight") || key.ends_with("key_norm.weight")) {
      key.replace(key.rfind('.'), std::string::npos, ".scale");
    } else if (location.scheme == vae_keys && tensor.shape.size() == 2 && key.find(".attn_1.") != std::string::npos) {
      tensor = tensor.reshaped({tensor.shape[0], tensor.shape[1], 1, 1});
    } else if (location.key == kClipNorm && (key.starts_with("embeddings.") || key.starts_with("encoder.") ||
                                             key.starts_with("final_layer_norm."))) {
      key.insert(0, kClipStart);
    }
    tensors.set(key, std::move(tensor));
  }
  return tensors;
}

void describe_vae(const Shapes& shapes, json& config) {
  const std::vector<std::int64_t> channels = shapes.widths("encoder.down_blocks.", ".resnets.0.conv1.weight");
  config["in_channels"] = shapes.size("encoder.conv_in.weight", 1);
  config["out_channels"] = shapes.size("decoder.conv_out.weight", 0);
  config["latent_channels"] = shapes.size("decoder.conv_in.weight", 1);
  config["block_out_channels"] = channels;
  config["down_block_types"] = std::vector<std::string>(channels.size(), "DownEncoderBlock2D");
  config["up_block_types"] = std::vector<std::string>(channels.size(), "UpDecoderBlock2D");
  config["layers_per_block"] = shapes.count("encoder.down_blocks.0.resnets.", ".conv1.weight");
  config["use_quant_conv"] = shapes.has("quant_conv.weight");
  config["use_post_quant_conv"] = shapes.has("post_quant_conv.weight");
  config["mid_block_add_attention"] = shapes.has("encoder.mid_block.attentions.0.group_norm.weight");
}

void describe_clip(const Shapes& shapes, bool projected, json& config) {
  const std::string table = "text_model.embeddings.token_embedding.weight";
  const bool open_clip = shapes.scheme() == open_clip_keys;
  std::int64_t layers = shapes.count("text_model.encoder.layers.", ".layer_norm1.weight");
  // SD 2 reads the layer before the last, so diffusers' form of its encoder ends there.
  if (open_clip && !projected && (config["num_hidden_layers"] == layers - 1 || layers == 24)) {
    --layers;
  }
  config["model_type"] = "clip_text_model";
  config["vocab_size"] = shapes.size(table, 0);
  config["hidden_size"] = shapes.size(table, 1);
  config["intermediate_size"] = shapes.size("text_model.encoder.layers.0.mlp.fc1.weight", 0);
  config["num_hidden_layers"] = layers;
  config["max_position_embeddings"] = shapes.size("text_model.embeddings.position_embedding.weight", 0);
  if (projected) {
    const std::string linear = "text_projection.weight";
    const Weights& tensors = shapes.tensors();
    const bool as_linear = tensors.contains(linear) && !tensors.at(linear).shape.empty();
    config["projection_dim"] = as_linear ? tensors.at(linear).shape[0] : shapes.size(linear, 1);
  }
  // OpenAI's encoder is the narrowest, and all others are OpenCLIP's, whichever keys they are stored under.
  constexpr std::int64_t kOpenAiWidth = 768;
  const bool plain_gelu = open_clip || projected || shapes.size(table, 1) > kOpenAiWidth;
  add_defaults(config, {{"num_attention_heads", shapes.size(table, 1) / kClipHeadWidth},
                        {"hidden_act", plain_gelu ? "gelu" : "quick_gelu"},
                        {"bos_token_id", 0},
                        {"pad_token_id", 1},
                        {"eos_token_id", 2}});
}

/// Weights that no parameter takes, in a block that others come from, are layers that the model would silently skip.
void refuse_further_layers(const Weights& tensors, const Weights& taken, const std::filesystem::path& path) {
  const auto head = [](const std::string& key) { return key.substr(0, key.find('.')); };
  std::set<std::string> heads;
  for (const std::string& key : taken.names()) {
    heads.insert(head(key));
  }
  for (const std::string& key : tensors.names()) {
    if (!taken.contains(key) && key.ends_with(".weight") && heads.contains(head(key))) {
      throw InputError(fmt::format("{} holds \"{}\", a layer that its family does not have. Use a plain model of {}.",
                                   path.string(), key, family_titles()));
    }
  }
}

} // namespace

Shapes::Shapes(const Weights& file, Location location, std::filesystem::path path)
    : tensors_(tensors_at(file, location)), location_(std::move(location)), path_(std::move(path)) {
  // A UNet's first level ends at the first block that is no resnet.
  while (tensors_.contains(fmt::format("input_blocks.{}.0.in_layers.0.weight", counts_.layers_per_block + 1))) {
    ++counts_.layers_per_block;
  }
}

const std::vector<std::int64_t>& Shapes::shape(const std::string& name) const {
  if (!has(name)) {
    throw InputError(fmt::format("{} lacks \"{}{}\". It is not a whole model of a family that dt trains.",
                                 path_.string(), location_.prefix, key(name)));
  }
  return tensors_.at(key(name)).shape;
}

std::vector<std::int64_t> Shapes::widths(const std::string& head, const char* tail) const {
  std::vector<std::int64_t> found;
  while (has(head + std::to_string(found.size()) + tail)) {
    found.push_back(size(head + std::to_string(found.size()) + tail, 0));
  }
  return found;
}

void add_defaults(json& config, const json& defaults) {
  for (const auto& [field, value] : defaults.get_ref<const json::object_t&>()) {
    if (config[field].is_null()) {
      config[field] = value;
    }
  }
}

PartSpec vae_spec(const json& usual) {
  const char* norm = "encoder.norm_out.weight";
  return {.name = "vae",
          .class_name = "AutoencoderKL",
          .locations = {{"first_stage_model.", vae_keys, norm},
                        {"vae.", vae_keys, norm},
                        {"", vae_keys, norm},
                        {"", same_keys, "encoder.conv_norm_out.weight"}},
          .describe = [usual](const Shapes& shapes, json& config) {
            config = config.empty() ? usual : config;
            describe_vae(shapes, config);
          }};
}

PartSpec clip_spec(std::string name, std::vector<Location> locations, std::string kohya_prefix, bool projected) {
  locations.insert(locations.end(), {{"", same_keys, kClipNorm}, {"", open_clip_keys, "ln_final.weight"}});
  return {std::move(name), projected ? "CLIPTextModelWithProjection" : "CLIPTextModel", std::move(locations),
          [projected](const Shapes& shapes, json& config) { describe_clip(shapes, projected, config); },
          std::move(kohya_prefix)};
}

SingleFile::SingleFile(std::filesystem::path path) : path_(std::move(path)) {
  refuse_pickle(path_);
  if (path_.extension() == ".json") {
    throw InputError(path_.string() + " holds no weights. Name the folder that it lies in.");
  }
  file_ = Weights::open(path_);
}

// Every family's places are tried, since other programs mix them, and a part of the wrong family should be named as
// such.
const Location* SingleFile::locate(const std::string& part) const {
  for (const FamilySpec& family : families()) {
    if (const PartSpec* spec = family.find(part)) {
      for (const Location& location : spec->locations) {
        if (file_.contains(location.prefix + location.key) ||
            (location.key == kClipNorm && file_.contains(location.prefix + location.key.substr(kClipStart.size())))) {
          return &location;
        }
      }
    }
  }
  return nullptr;
}

const Location& SingleFile::require(const std::string& part) const {
  if (const Location* location = locate(part)) {
    return *location;
  }
  throw InputError(fmt::format("{} holds no {}. Name a file that does.", path_.string(), part));
}

void SingleFile::refuse_unknown_layout(const PartSpec& part) const {
  for (const Location& location : part.locations) {
    // The last word of a prefix, such as "transformer.", is the first that another layout changes.
    const std::size_t cut = location.prefix.rfind('.', location.prefix.size() - 2);
    const std::string start = cut == std::string::npos ? location.prefix : location.prefix.substr(0, cut + 1);
    for (const std::string& key : file_.names()) {
      if (!start.empty() && key.starts_with(start) && key.ends_with(".weight")) {
        throw InputError(
            fmt::format(R"({} holds a part of a {}, or one with keys that dt does not know, such as "{}". )"
                        "Name a whole one with --clip_l, --clip_g, --t5xxl or --ae.",
                        path_.string(), part.name, key));
      }
    }
  }
}

const FamilySpec& SingleFile::family() const {
  const auto refuse = [&](const std::string& what) {
    return InputError(fmt::format("{} {}. Give --pretrained_model_name_or_path a base model of {}.", path_.string(),
                                  what, family_titles()));
  };
  // A ControlNet may have a part of its denoiser's keys.
  if (holds("controlnet") && !holds("unet")) {
    throw InputError(path_.string() +
                     " is a ControlNet. Give it to --controlnet_model_name_or_path, and name its base model here.");
  }
  std::vector<const FamilySpec*> candidates;
  for (const FamilySpec& family : families()) {
    if (holds(family.denoiser())) {
      candidates.push_back(&family);
    }
  }
  if (candidates.empty()) {
    if (std::ranges::any_of(file_.names(), [](const auto& key) { return key.find("lora") != std::string::npos; })) {
      throw refuse("is a LoRA, which --network_weights takes, and not a model");
    }
    if (holds("text_encoder") || holds("text_encoder_2")) {
      throw refuse("holds no denoiser, only a text encoder, which is for --clip_l, --clip_g or --t5xxl");
    }
    throw refuse(holds("vae") && locate("vae")->prefix.empty() ? "is a VAE, for --pretrained_vae_model_name_or_path"
                                                               : "holds no model of a family that dt trains");
  }
  const FamilySpec& first = *candidates.front();
  for (const auto& [key, what] : first.refused_keys) {
    if (file_.contains(key)) {
      throw refuse(what);
    }
  }
  json config = json::object();
  describe(first.denoiser(), first, config);
  return choose_family(candidates, config);
}

void SingleFile::describe(const std::string& part, const FamilySpec& family, json& config) const {
  const PartSpec& spec = *family.find(part);
  if (part == "controlnet" && file_.contains("difference")) {
    throw InputError(path_.string() +
                     " holds a ControlNet's difference from its base model. Name the whole ControlNet.");
  }
  if (part != "scheduler") {
    spec.describe(shapes(part), config);
    const bool of_transformers = part.starts_with("text_encoder");
    config[of_transformers ? "architectures" : "_class_name"] =
        of_transformers ? json::array({spec.class_name}) : json(spec.class_name);
    return;
  }
  if (config.empty()) {
    spec.describe(shapes(family.denoiser()), config);
  }
  if (file_.contains("ztsnr")) {
    config["rescale_betas_zero_snr"] = true;
  }
}

Weights SingleFile::weights(const std::string& part, const diffusion::Model& model) const {
  const Location& location = require(part);
  const Weights tensors = tensors_at(file_, location);
  std::vector<Link> links = links_of(location.scheme, model.parameter_shapes());
  std::vector<diffusion::ParameterShape> wanted;
  for (Link& link : links) {
    // Some programs store OpenCLIP's projection as a linear layer.
    if (link.change == KeyChange::Transpose && tensors.contains(link.key + ".weight")) {
      link = {link.key + ".weight", link.members};
    }
    wanted.push_back({link.key, link.shape()});
  }
  const diffusion::Alias alias = location.scheme == same_keys ? model.file_format().alias : nullptr;
  const Weights originals = diffusion::select_parameters(tensors, wanted, alias, path_);
  if (part != "vae" && !part.starts_with("text_encoder")) {
    refuse_further_layers(tensors, originals, path_);
  }
  Weights weights;
  for (const Link& link : links) {
    split_original(link, originals.at(link.key), weights);
  }
  return weights;
}

} // namespace dt::examples
