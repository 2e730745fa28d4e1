#include "examples/diffusion/files/single_file.h"

#include <c10/util/accumulate.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>

#include "dt/errors.h"
#include "examples/diffusion/files/layout.h"

namespace dt::examples {
namespace {

using nlohmann::json;

constexpr const char* kDenoiser = "model.diffusion_model.";

/// A place where files keep a part, and a key by which it is known there.
struct Sign {
  std::string_view part;
  const char* prefix;
  Scheme scheme;
  const char* key;
};

constexpr auto kSigns = std::to_array<Sign>({
    {"unet", kDenoiser, Scheme::Unet, "output_blocks.0.0.in_layers.0.weight"},
    {"unet", "", Scheme::Unet, "output_blocks.0.0.in_layers.0.weight"},
    {"unet", "", Scheme::Same, "up_blocks.0.resnets.0.norm1.weight"},
    {"transformer", kDenoiser, Scheme::Flux, "double_blocks.0.img_mod.lin.weight"},
    {"transformer", "", Scheme::Flux, "double_blocks.0.img_mod.lin.weight"},
    {"transformer", "", Scheme::Same, "time_text_embed.text_embedder.linear_1.weight"},
    {"controlnet", "control_model.", Scheme::Unet, "zero_convs.0.0.weight"},
    {"controlnet", "", Scheme::Unet, "zero_convs.0.0.weight"},
    {"controlnet", "", Scheme::Same, "controlnet_down_blocks.0.weight"},
    {"controlnet", "", Scheme::Same, "controlnet_x_embedder.weight"},
    {"vae", "first_stage_model.", Scheme::Vae, "encoder.norm_out.weight"},
    {"vae", "vae.", Scheme::Vae, "encoder.norm_out.weight"},
    {"vae", "", Scheme::Vae, "encoder.norm_out.weight"},
    {"vae", "", Scheme::Same, "encoder.conv_norm_out.weight"},
    {"text_encoder", "cond_stage_model.transformer.", Scheme::Same, "text_model.final_layer_norm.weight"},
    {"text_encoder", "cond_stage_model.transformer.", Scheme::Same, "final_layer_norm.weight"},
    {"text_encoder", "cond_stage_model.model.", Scheme::OpenClip, "ln_final.weight"},
    {"text_encoder", "conditioner.embedders.0.transformer.", Scheme::Same, "text_model.final_layer_norm.weight"},
    {"text_encoder", "text_encoders.clip_l.transformer.", Scheme::Same, "text_model.final_layer_norm.weight"},
    {"text_encoder_2", "conditioner.embedders.1.model.", Scheme::OpenClip, "ln_final.weight"},
    {"text_encoder_2", "text_encoders.t5xxl.transformer.", Scheme::Same, "encoder.final_layer_norm.weight"},
});

/// A part's tensors without their prefix, and with the spellings of other programs made the usual ones.
Weights tensors_at(const Weights& file, const Location& location) {
  Weights tensors;
  for (const std::string& full : file.names()) {
    if (!full.starts_with(location.prefix)) {
      continue;
    }
    std::string key = full.substr(location.prefix.size());
    StoredTensor tensor = file.at(full);
    if (location.scheme == Scheme::Flux && (key.ends_with("query_norm.weight") || key.ends_with("key_norm.weight"))) {
      key.replace(key.rfind('.'), std::string::npos, ".scale");
    } else if (location.scheme == Scheme::Vae && tensor.shape.size() == 2 &&
               key.find(".attn_1.") != std::string::npos) {
      tensor = tensor.reshaped({tensor.shape[0], tensor.shape[1], 1, 1});
    } else if (location.prefix == "cond_stage_model.transformer." && !key.starts_with("text_model.")) {
      key.insert(0, "text_model.");
    }
    tensors.set(key, std::move(tensor));
  }
  return tensors;
}

/// Answers questions about a part's shapes, which are put in diffusers' names.
class Shapes {
 public:
  Shapes(const Weights& file, Location location, std::filesystem::path path)
      : tensors_(tensors_at(file, location)), location_(std::move(location)), path_(std::move(path)) {
    if (location_.scheme == Scheme::Unet) {
      // The first level ends at the first block that is no resnet.
      while (tensors_.contains(fmt::format("input_blocks.{}.0.in_layers.0.weight", counts_.layers_per_block + 1))) {
        ++counts_.layers_per_block;
      }
    }
  }

  [[nodiscard]] bool has(const std::string& name) const { return tensors_.contains(key(name)); }

  [[nodiscard]] const std::vector<std::int64_t>& shape(const std::string& name) const {
    if (!has(name)) {
      throw InputError(fmt::format("{} lacks \"{}{}\". It is not a whole model of a family that dt trains.",
                                   path_.string(), location_.prefix, key(name)));
    }
    return tensors_.at(key(name)).shape;
  }

  /// 0 for a dimension that is not there, which no config allows.
  [[nodiscard]] std::int64_t size(const std::string& name, std::size_t dimension) const {
    return dimension < shape(name).size() ? shape(name)[dimension] : 0;
  }

  /// The first dimension of `head`0`tail`, `head`1`tail` and so on, as far as they go.
  [[nodiscard]] std::vector<std::int64_t> widths(const std::string& head, const char* tail) const {
    std::vector<std::int64_t> found;
    while (has(head + std::to_string(found.size()) + tail)) {
      found.push_back(size(head + std::to_string(found.size()) + tail, 0));
    }
    return found;
  }

  [[nodiscard]] std::int64_t count(const std::string& head, const char* tail) const {
    return std::ssize(widths(head, tail));
  }

  [[nodiscard]] Scheme scheme() const { return location_.scheme; }
  [[nodiscard]] const Weights& tensors() const { return tensors_; }

 private:
  [[nodiscard]] std::string key(const std::string& name) const { return original_key(location_.scheme, name, counts_); }

  Weights tensors_;
  Location location_;
  std::filesystem::path path_;
  BlockCounts counts_;
};

void add_defaults(json& config, const json& defaults) {
  for (const auto& [field, value] : defaults.get_ref<const json::object_t&>()) {
    if (config[field].is_null()) {
      config[field] = value;
    }
  }
}

constexpr std::int64_t kHeadWidth = 64;
constexpr const char* kMiddleProjection = "mid_block.attentions.0.proj_in.weight";
constexpr const char* kSizeEmbedding = "add_embedding.linear_1.weight";

std::int64_t side_of(FamilyKind family) {
  if (family == FamilyKind::Sd1) {
    return 512;
  }
  return family == FamilyKind::Sd2 ? 768 : 1024;
}

void describe_stem(const Shapes& shapes, json& config) {
  const std::string stem = "controlnet_cond_embedding.";
  // In the original, the stem's last convolution looks like one more block.
  const std::vector<std::int64_t> blocks = shapes.widths(stem + "blocks.", ".weight");
  std::vector<std::int64_t> channels = {shapes.size(stem + "conv_in.weight", 0)};
  for (std::size_t i = 1; i < blocks.size(); i += 2) {
    channels.push_back(blocks[i]);
  }
  config["_class_name"] = "ControlNetModel";
  config["conditioning_channels"] = shapes.size(stem + "conv_in.weight", 1);
  config["conditioning_embedding_out_channels"] = channels;
}

void describe_unet(const Shapes& shapes, FamilyKind family, bool controlnet, json& config) {
  const std::vector<std::int64_t> channels = shapes.widths("down_blocks.", ".resnets.0.conv1.weight");
  std::vector<std::string> down;
  std::vector<std::string> up;
  std::vector<std::int64_t> depths;
  std::vector<std::int64_t> heads;
  for (std::size_t level = 0; level < channels.size(); ++level) {
    const std::string blocks = "attentions.0.transformer_blocks.";
    const std::int64_t depth = shapes.count(fmt::format("down_blocks.{}.{}", level, blocks), ".norm1.weight");
    down.emplace_back(depth > 0 ? "CrossAttnDownBlock2D" : "DownBlock2D");
    up.emplace(up.begin(), depth > 0 ? "CrossAttnUpBlock2D" : "UpBlock2D");
    // The middle block goes by the last level's entry.
    const bool last = level + 1 == channels.size();
    depths.push_back(std::max<std::int64_t>(last ? shapes.count("mid_block." + blocks, ".norm1.weight") : depth, 1));
    heads.push_back(family == FamilyKind::Sd1 ? 8 : channels[level] / kHeadWidth);
  }
  config["in_channels"] = shapes.size("conv_in.weight", 1);
  config["block_out_channels"] = channels;
  config["down_block_types"] = down;
  config["layers_per_block"] = shapes.count("down_blocks.0.resnets.", ".conv1.weight");
  config["transformer_layers_per_block"] = depths;
  config["cross_attention_dim"] = shapes.size("mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight", 1);
  config["use_linear_projection"] = shapes.shape(kMiddleProjection).size() == 2;
  add_defaults(config, {{"attention_head_dim", heads}, {"upcast_attention", family == FamilyKind::Sd2}});
  if (shapes.has(kSizeEmbedding)) {
    config["addition_embed_type"] = "text_time";
    config["projection_class_embeddings_input_dim"] = shapes.size(kSizeEmbedding, 1);
    add_defaults(config, {{"addition_time_embed_dim", 256}});
  }
  if (controlnet) {
    describe_stem(shapes, config);
    return;
  }
  config["_class_name"] = "UNet2DConditionModel";
  config["out_channels"] = shapes.size("conv_out.weight", 0);
  config["up_block_types"] = up;
  add_defaults(config, {{"sample_size", side_of(family) / 8}});
}

void describe_flux(const Shapes& shapes, bool controlnet, json& config) {
  const std::int64_t head_width = shapes.size("transformer_blocks.0.attn.norm_q.weight", 0);
  config["_class_name"] = controlnet ? "FluxControlNetModel" : "FluxTransformer2DModel";
  config["in_channels"] = shapes.size("x_embedder.weight", 1);
  config["num_layers"] = shapes.count("transformer_blocks.", ".norm1.linear.weight");
  config["num_single_layers"] = shapes.count("single_transformer_blocks.", ".norm.linear.weight");
  config["attention_head_dim"] = head_width;
  config["num_attention_heads"] = shapes.size("x_embedder.weight", 0) / std::max<std::int64_t>(head_width, 1);
  config["joint_attention_dim"] = shapes.size("context_embedder.weight", 1);
  config["pooled_projection_dim"] = shapes.size("time_text_embed.text_embedder.linear_1.weight", 1);
  config["guidance_embeds"] = shapes.has("time_text_embed.guidance_embedder.linear_1.weight");
  if (!controlnet) {
    config["out_channels"] = shapes.size("proj_out.weight", 0);
  } else if (shapes.has("controlnet_mode_embedder.weight")) {
    config["num_mode"] = shapes.size("controlnet_mode_embedder.weight", 0);
  }
}

void describe_vae(const Shapes& shapes, FamilyKind family, json& config) {
  const std::vector<std::int64_t> channels = shapes.widths("encoder.down_blocks.", ".resnets.0.conv1.weight");
  if (config.empty()) {
    config = {{"sample_size", side_of(family)}, {"scaling_factor", family == FamilyKind::Sdxl ? 0.13025 : 0.18215}};
    if (family == FamilyKind::Flux) {
      config["scaling_factor"] = 0.3611;
      config["shift_factor"] = 0.1159;
    }
  }
  config["_class_name"] = "AutoencoderKL";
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
  const bool open_clip = shapes.scheme() == Scheme::OpenClip;
  std::int64_t layers = shapes.count("text_model.encoder.layers.", ".layer_norm1.weight");
  // SD 2 reads the layer before the last, so diffusers' form of its encoder ends there.
  if (open_clip && !projected && (config["num_hidden_layers"] == layers - 1 || layers == 24)) {
    --layers;
  }
  config["architectures"] = json::array({projected ? "CLIPTextModelWithProjection" : "CLIPTextModel"});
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
  add_defaults(config, {{"num_attention_heads", shapes.size(table, 1) / kHeadWidth},
                        {"hidden_act", open_clip ? "gelu" : "quick_gelu"},
                        {"bos_token_id", 0},
                        {"pad_token_id", 1},
                        {"eos_token_id", 2}});
}

void describe_t5(const Shapes& shapes, json& config) {
  const std::string table = shapes.has("shared.weight") ? "shared.weight" : "encoder.embed_tokens.weight";
  const std::string attention = "encoder.block.0.layer.0.SelfAttention.";
  const std::int64_t heads = shapes.size(attention + "relative_attention_bias.weight", 1);
  config["architectures"] = json::array({"T5EncoderModel"});
  config["model_type"] = "t5";
  config["vocab_size"] = shapes.size(table, 0);
  config["d_model"] = shapes.size(table, 1);
  config["d_ff"] = shapes.size("encoder.block.0.layer.1.DenseReluDense.wo.weight", 1);
  config["d_kv"] = shapes.size(attention + "q.weight", 0) / std::max<std::int64_t>(heads, 1);
  config["num_heads"] = heads;
  config["num_layers"] = shapes.count("encoder.block.", ".layer.0.layer_norm.weight");
  config["relative_attention_num_buckets"] = shapes.size(attention + "relative_attention_bias.weight", 0);
  if (!config.contains("is_gated_act")) {
    add_defaults(config, {{"feed_forward_proj", "gated-gelu"}});
  }
}

json usual_scheduler(FamilyKind family, bool guided) {
  if (family == FamilyKind::Flux) {
    return {{"_class_name", "FlowMatchEulerDiscreteScheduler"},
            {"shift", guided ? 3.0 : 1.0},
            {"use_dynamic_shifting", guided}};
  }
  json config = {{"_class_name", family == FamilyKind::Sd1 ? "PNDMScheduler" : "DDIMScheduler"},
                 {"beta_schedule", "scaled_linear"},
                 {"beta_start", 0.00085},
                 {"beta_end", 0.012},
                 {"clip_sample", false},
                 {"set_alpha_to_one", false},
                 {"skip_prk_steps", true},
                 {"steps_offset", 1},
                 {"prediction_type", family == FamilyKind::Sd2 ? "v_prediction" : "epsilon"}};
  if (family == FamilyKind::Sdxl) {
    config["_class_name"] = "EulerDiscreteScheduler";
    config["timestep_spacing"] = "leading";
  }
  return config;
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
      throw InputError(
          fmt::format("{} holds \"{}\", a layer that its family does not have. Use a plain SD 1, SD 2, "
                      "SDXL or FLUX.1 model.",
                      path.string(), key));
    }
  }
}

} // namespace

Location usual_location(FamilyKind family, const std::string& part) {
  const bool flux = family == FamilyKind::Flux;
  if (part == "controlnet") {
    // Those of SDXL and FLUX are published with diffusers' keys, and diffusers reads no others for them.
    return flux || family == FamilyKind::Sdxl ? Location{} : Location{"control_model.", Scheme::Unet};
  }
  if (flux) {
    return {"", Scheme::Flux};
  }
  if (part == "unet") {
    return {kDenoiser, Scheme::Unet};
  }
  if (part == "vae") {
    return {"first_stage_model.", Scheme::Vae};
  }
  if (family == FamilyKind::Sdxl) {
    return part == "text_encoder" ? Location{"conditioner.embedders.0.transformer."}
                                  : Location{"conditioner.embedders.1.model.", Scheme::OpenClip};
  }
  return family == FamilyKind::Sd1 ? Location{"cond_stage_model.transformer."}
                                   : Location{"cond_stage_model.model.", Scheme::OpenClip};
}

SingleFile::SingleFile(std::filesystem::path path) : path_(std::move(path)) {
  refuse_pickle(path_);
  if (path_.extension() == ".json") {
    throw InputError(path_.string() + " holds no weights. Name the folder that it lies in.");
  }
  file_ = Weights::open(path_);
}

std::optional<Location> SingleFile::locate(const std::string& part) const {
  for (const Sign& sign : kSigns) {
    if (sign.part == part && file_.contains(std::string(sign.prefix) + sign.key)) {
      return Location{sign.prefix, sign.scheme};
    }
  }
  return std::nullopt;
}

Location SingleFile::require(const std::string& part) const {
  if (const std::optional<Location> location = locate(part)) {
    return *location;
  }
  throw InputError(fmt::format("{} holds no {}. Name a file that does.", path_.string(), part));
}

FamilyKind SingleFile::family() const {
  const auto refuse = [&](const char* what, const char* remedy) {
    return InputError(fmt::format("{} {}. {}.", path_.string(), what, remedy));
  };
  constexpr const char* kRemedy = "Give --pretrained_model_name_or_path an SD 1, SD 2, SDXL base or FLUX.1 model";
  if (holds("controlnet") && !holds("unet")) {
    throw refuse("is a ControlNet", "Give it to --controlnet_model_name_or_path, and name its base model here");
  }
  if (holds("transformer")) {
    return FamilyKind::Flux;
  }
  if (!holds("unet")) {
    if (std::ranges::any_of(file_.names(), [](const auto& key) { return key.find("lora") != std::string::npos; })) {
      throw refuse("is a LoRA, not a model", kRemedy);
    }
    throw refuse(holds("vae") && locate("vae")->prefix.empty() ? "is a VAE, for --pretrained_vae_model_name_or_path"
                                                               : "holds no model of a family that dt trains",
                 kRemedy);
  }
  if (file_.contains("conditioner.embedders.0.model.ln_final.weight")) {
    throw refuse("is SDXL's refiner", kRemedy);
  }
  if (file_.contains("edm_mean") || file_.contains("edm_vpred.sigma_max")) {
    throw refuse("was trained on EDM's noise schedule, which dt does not have", kRemedy);
  }
  const Shapes unet(file_, require("unet"), path_);
  if (unet.has(kSizeEmbedding)) {
    return FamilyKind::Sdxl;
  }
  return unet.shape(kMiddleProjection).size() == 2 ? FamilyKind::Sd2 : FamilyKind::Sd1;
}

std::string SingleFile::stated_prediction() const {
  if (const auto stated = file_.metadata().find("modelspec.prediction_type"); stated != file_.metadata().end()) {
    if (stated->second == "v" || stated->second == "epsilon") {
      return stated->second == "v" ? "v_prediction" : "epsilon";
    }
  }
  if (file_.contains("v_pred")) {
    return "v_prediction";
  }
  // By this count of steps diffusers knows SD 2's base model.
  constexpr std::int64_t kBaseSteps = 875'000;
  if (file_.contains("global_step")) {
    const StoredTensor& steps = file_.at("global_step");
    if (c10::multiply_integers(steps.shape) == 1 && steps.dtype == at::kLong &&
        steps.read().item<std::int64_t>() == kBaseSteps) {
      return "epsilon";
    }
  }
  return {};
}

void SingleFile::describe(const std::string& part, FamilyKind family, json& config) const {
  const bool flux = family == FamilyKind::Flux;
  if (part == "scheduler") {
    if (config.empty()) {
      config = usual_scheduler(
          family,
          flux &&
              Shapes(file_, require("transformer"), path_).has("time_text_embed.guidance_embedder.linear_1.weight"));
    }
    if (!flux && !stated_prediction().empty()) {
      config["prediction_type"] = stated_prediction();
    }
    if (file_.contains("ztsnr")) {
      config["rescale_betas_zero_snr"] = true;
    }
    return;
  }
  const Shapes shapes(file_, require(part), path_);
  const bool controlnet = part == "controlnet";
  if (part == "vae") {
    describe_vae(shapes, family, config);
  } else if (part == "text_encoder_2" && flux) {
    describe_t5(shapes, config);
  } else if (part.starts_with("text_encoder")) {
    describe_clip(shapes, part == "text_encoder_2", config);
  } else if (controlnet && file_.contains("difference")) {
    throw InputError(path_.string() +
                     " holds a ControlNet's difference from its base model. Name the whole ControlNet.");
  } else if (flux) {
    describe_flux(shapes, controlnet, config);
  } else {
    describe_unet(shapes, family, controlnet, config);
  }
}

Weights SingleFile::weights(const std::string& part, const diffusion::Model& model) const {
  const Location location = require(part);
  const Weights tensors = tensors_at(file_, location);
  if (tensors.contains("scaled_fp8")) {
    throw InputError(path_.string() + " is quantised. Use the model's fp32, bf16 or fp16 weights.");
  }
  std::vector<Link> links = links_of(location.scheme, model.parameter_shapes());
  std::vector<diffusion::ParameterShape> wanted;
  for (Link& link : links) {
    // Some programs store OpenCLIP's projection as a linear layer.
    if (link.change == Link::Change::Transpose && tensors.contains(link.key + ".weight")) {
      link = {link.key + ".weight", link.members};
    }
    wanted.push_back({link.key, link.shape()});
  }
  const diffusion::Alias alias = location.scheme == Scheme::Same ? model.file_format().alias : nullptr;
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
