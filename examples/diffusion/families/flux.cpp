#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "dt/errors.h"
#include "examples/diffusion/family.h"
#include "examples/diffusion/files/single_file.h"
#include "examples/diffusion/models/flux.h"
#include "examples/diffusion/models/t5.h"

namespace dt::examples {
namespace {

using diffusion::FluxControlNet;
using diffusion::FluxOptions;
using diffusion::FluxTransformer;
using nlohmann::json;

// diffusers' scripts validate at this guidance, whatever --guidance_scale says.
constexpr double kSamplingGuidance = 3.5;
constexpr const char* kModulation = "modulation";
constexpr const char* kGuidanceEmbedder = "time_text_embed.guidance_embedder.linear_1.weight";

class FluxFamily final : public Family {
 public:
  FluxFamily(const ModelSource& source, const FamilyOptions& settings, const Component<FluxTransformer>& transformer)
      : Family(source, settings, transformer.saved()),
        transformer_(transformer),
        schedule_(source.part("scheduler").config, options.sampling_steps > 0) {
    side_multiple *= 2; // A token is a patch of 2 x 2 latents.
    encodes_condition = true;
    const FluxOptions& flux = transformer_.model.options();
    const diffusion::ClipOptions& clip = add_clip(
        source, "text_encoder", "tokenizer", [](const auto& output) { return Tensors{{"pooled", output.pooled}}; });
    text_encoders.back().output_size = clip.hidden_size;
    add_t5(source);
    if (options.controlnet && source.has("controlnet")) {
      const Component<FluxControlNet> saved(source, "controlnet");
      diffusion::check_compatible(saved.model.options(), flux);
      controlnet_ = saved.model;
      controlnet = saved.saved();
    }
    source.verify();
    require_equal(transformer_.part, "in_channels", flux.in_channels, flux.out_channels.value_or(flux.in_channels));
    require_equal(vae.part, "4 x latent_channels", 4 * vae.model.options().latent_channels, flux.in_channels);
    require_equal(source.part("text_encoder"), "hidden_size", clip.hidden_size, flux.pooled_projection_dim);
    if (options.controlnet && !controlnet_) {
      build_controlnet(*options.controlnet);
    }
  }

  [[nodiscard]] at::Tensor sample(const SamplingInputs& inputs) const override {
    at::Tensor latents = inputs.noise();
    const std::vector<double> sigmas = schedule_.sampling_sigmas(inputs.steps, latents.size(2) * latents.size(3) / 4);
    for (std::size_t i = 0; i + 1 < sigmas.size(); ++i) {
      inputs.pause();
      const at::Tensor timestep = latents.new_full({latents.size(0)}, schedule_.timestep(sigmas[i]));
      latents = latents.add(velocity(latents, timestep, inputs.batch, kSamplingGuidance), sigmas[i + 1] - sigmas[i]);
    }
    return latents;
  }

  [[nodiscard]] bool precomputes() const override { return transformer_.model.has_frozen_modulation(); }

  /// A row lacks the pooled prompt if each step encodes its own.
  [[nodiscard]] Tensors cues(const Tensors& row) const override {
    return row.contains("pooled") ? Tensors{{"pooled", row.at("pooled").clone()}, {"timestep", row.at("timestep")}}
                                  : Tensors();
  }

  [[nodiscard]] Tensors precompute(const Tensors& cues) const override {
    const at::Tensor& timestep = cues.at("timestep");
    return {{kModulation, transformer_.model.modulation(
                              {.pooled = cues.at("pooled"),
                               .timestep = timestep,
                               .guidance = timestep.new_full(timestep.sizes(), options.objective.guidance)})}};
  }

 private:
  void add_t5(const ModelSource& source) {
    const Component<diffusion::T5Encoder> t5(source, "text_encoder_2");
    const diffusion::T5Options& sizes = t5.model.options();
    text_encoders.push_back({.part = t5.saved(),
                             .tokenizer_name = "tokenizer_2",
                             .tokenizer = source.open_tokenizer("tokenizer_2"),
                             .length = options.text.t5_length,
                             .output_size = options.text.t5_length * sizes.d_model,
                             .run = [model = t5.model](const at::Tensor& ids, const at::Tensor& /*mask*/) {
                               return Tensors{{"text", model.forward(ids)}};
                             }});
    require_equal(t5.part, "d_model", sizes.d_model, transformer_.model.options().joint_attention_dim);
    require_vocabulary(t5.part, sizes.vocab_size, *text_encoders.back().tokenizer);
  }

  void build_controlnet(const NewControlNet& wanted) {
    FluxOptions own = transformer_.model.options();
    if (wanted.double_layers + wanted.single_layers == 0) {
      Flags::refuse("num_double_layers", "and --num_single_layers are both 0. A ControlNet needs a block.");
    }
    if (wanted.double_layers > own.num_layers || wanted.single_layers > own.num_single_layers) {
      throw InputError(
          fmt::format("--num_double_layers {} and --num_single_layers {} ask for more blocks than {} has to "
                      "copy: it has {} and {}. Lower them.",
                      wanted.double_layers, wanted.single_layers, transformer_.part.path.string(), own.num_layers,
                      own.num_single_layers));
    }
    own.out_channels.reset();
    own.num_layers = wanted.double_layers;
    own.num_single_layers = wanted.single_layers;
    controlnet_ = build_empty<FluxControlNet>(own);
    controlnet = {"controlnet", *controlnet_, controlnet_->initial_weights(transformer_.weights)};
  }

  /// Draws token by token, as diffusers' ControlNet script does.
  [[nodiscard]] at::Tensor draw_noise(at::IntArrayRef shape, Noise& source) const override {
    const at::Tensor tokens = source.normal({1, shape[1] * shape[2] / 4, 4 * shape[0]});
    return diffusion::unpack_latents(tokens, shape[1], shape[2]).squeeze(0);
  }

  [[nodiscard]] Level draw_level(Noise& source, std::optional<double> place) const override {
    const TimestepDensity& density = options.objective.timesteps;
    const double sigma = schedule_.training_sigma(place ? *place : density.draw(source));
    return {.timestep = schedule_.timestep(sigma), .level = sigma, .weight = density.weight(sigma)};
  }

  [[nodiscard]] at::Tensor error(const Tensors& batch) const override {
    const at::Tensor& clean = batch.at("clean");
    const at::Tensor& noise = batch.at("noise");
    const at::Tensor noisy = clean.lerp(noise, batch.at("level").view({-1, 1, 1, 1}));
    return velocity(noisy, batch.at("timestep"), batch, options.objective.guidance).sub(noise.sub(clean));
  }

  /// Gives what the transformer predicts, steered if there is a ControlNet, in fp32.
  [[nodiscard]] at::Tensor velocity(const at::Tensor& latents, const at::Tensor& timestep, const Tensors& batch,
                                    double guidance) const {
    const std::int64_t height = latents.size(2);
    const std::int64_t width = latents.size(3);
    const diffusion::FluxInputs inputs{.image = diffusion::pack_latents(latents),
                                       .image_ids = diffusion::image_ids(height, width, latents.device()),
                                       .text = batch.at("text"),
                                       .pooled = batch.at("pooled"),
                                       .timestep = timestep,
                                       .guidance = timestep.new_full(timestep.sizes(), guidance)};
    diffusion::FluxResiduals residuals;
    if (controlnet_) {
      residuals = controlnet_->forward(inputs, diffusion::pack_latents(batch.at("condition")));
    }
    const at::Tensor modulation = batch.contains(kModulation) ? batch.at(kModulation) : at::Tensor();
    return diffusion::unpack_latents(transformer_.model.forward(inputs, residuals, modulation).to(at::kFloat), height,
                                     width);
  }

  Component<FluxTransformer> transformer_;
  FlowSchedule schedule_;
  std::optional<FluxControlNet> controlnet_;
};

KeyPlace flux_keys(KeyName name, const BlockCounts& /*counts*/) {
  if (name.take("transformer_blocks.")) {
    return name.after(fmt::format("double_blocks.{}.", name.number()),
                      {{"norm1.linear.", "img_mod.lin."},
                       {"attn.to_q.", "img_attn.qkv.", 0},
                       {"attn.to_k.", "img_attn.qkv.", 1},
                       {"attn.to_v.", "img_attn.qkv.", 2},
                       {"attn.norm_q.weight", "img_attn.norm.query_norm.scale"},
                       {"attn.norm_k.weight", "img_attn.norm.key_norm.scale"},
                       {"attn.to_out.0.", "img_attn.proj."},
                       {"ff.net.0.proj.", "img_mlp.0."},
                       {"ff.net.2.", "img_mlp.2."},
                       {"norm1_context.linear.", "txt_mod.lin."},
                       {"attn.add_q_proj.", "txt_attn.qkv.", 0},
                       {"attn.add_k_proj.", "txt_attn.qkv.", 1},
                       {"attn.add_v_proj.", "txt_attn.qkv.", 2},
                       {"attn.norm_added_q.weight", "txt_attn.norm.query_norm.scale"},
                       {"attn.norm_added_k.weight", "txt_attn.norm.key_norm.scale"},
                       {"attn.to_add_out.", "txt_attn.proj."},
                       {"ff_context.net.0.proj.", "txt_mlp.0."},
                       {"ff_context.net.2.", "txt_mlp.2."}});
  }
  if (name.take("single_transformer_blocks.")) {
    return name.after(fmt::format("single_blocks.{}.", name.number()), //
                      {{"norm.linear.", "modulation.lin."},
                       {"attn.to_q.", "linear1.", 0},
                       {"attn.to_k.", "linear1.", 1},
                       {"attn.to_v.", "linear1.", 2},
                       {"proj_mlp.", "linear1.", 3},
                       {"attn.norm_q.weight", "norm.query_norm.scale"},
                       {"attn.norm_k.weight", "norm.key_norm.scale"},
                       {"proj_out.", "linear2."}});
  }
  for (const KeyRename& embedder : {KeyRename{"time_text_embed.timestep_embedder.", "time_in."},
                                    KeyRename{"time_text_embed.text_embedder.", "vector_in."},
                                    KeyRename{"time_text_embed.guidance_embedder.", "guidance_in."}}) {
    if (name.take(embedder.from)) {
      return name.after(std::string(embedder.to), {{"linear_1.", "in_layer."}, {"linear_2.", "out_layer."}});
    }
  }
  // The original's last modulation is shift and scale, where diffusers has scale and shift.
  return name.after("", {{"x_embedder.", "img_in."},
                         {"context_embedder.", "txt_in."},
                         {"norm_out.linear.", "final_layer.adaLN_modulation.1.", 0, KeyChange::SwapHalves},
                         {"proj_out.", "final_layer.linear."}});
}

void describe_flux(const Shapes& shapes, json& config) {
  const std::int64_t head_width = shapes.size("transformer_blocks.0.attn.norm_q.weight", 0);
  config["in_channels"] = shapes.size("x_embedder.weight", 1);
  config["num_layers"] = shapes.count("transformer_blocks.", ".norm1.linear.weight");
  config["num_single_layers"] = shapes.count("single_transformer_blocks.", ".norm.linear.weight");
  config["attention_head_dim"] = head_width;
  config["num_attention_heads"] = shapes.size("x_embedder.weight", 0) / std::max<std::int64_t>(head_width, 1);
  config["joint_attention_dim"] = shapes.size("context_embedder.weight", 1);
  config["pooled_projection_dim"] = shapes.size("time_text_embed.text_embedder.linear_1.weight", 1);
  config["guidance_embeds"] = shapes.has(kGuidanceEmbedder);
  if (!shapes.has("controlnet_x_embedder.weight")) {
    config["out_channels"] = shapes.size("proj_out.weight", 0);
  } else if (shapes.has("controlnet_mode_embedder.weight")) {
    config["num_mode"] = shapes.size("controlnet_mode_embedder.weight", 0);
  }
}

void describe_t5(const Shapes& shapes, json& config) {
  const std::string table = shapes.has("shared.weight") ? "shared.weight" : "encoder.embed_tokens.weight";
  const std::string attention = "encoder.block.0.layer.0.SelfAttention.";
  const std::int64_t heads = shapes.size(attention + "relative_attention_bias.weight", 1);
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

void describe_flow(const Shapes& transformer, json& config) {
  const bool guided = transformer.has(kGuidanceEmbedder);
  config = {{"_class_name", "FlowMatchEulerDiscreteScheduler"},
            {"shift", guided ? 3.0 : 1.0},
            {"use_dynamic_shifting", guided}};
}

void answer_flux_flags(Flags& flags) {
  flags.unneeded({"crops_coords_top_left_h", "crops_coords_top_left_w"}, "only SDXL takes crop coordinates");
  if (flags.given("snr_gamma")) {
    Flags::refuse("snr_gamma", "is for Stable Diffusion. For FLUX, choose a --weighting_scheme.");
  }
  if (flags.given("prediction_type")) {
    Flags::refuse("prediction_type", "is for Stable Diffusion. Leave it out: FLUX predicts a flow.");
  }
  flags.unneeded("validation_scheduler", "FLUX is sampled with Euler steps along its flow");
  flags.unneeded("validation_negative_prompt", "FLUX is sampled in one pass, with no prompt to steer away from");
  flags.unneeded("clip_skip", "FLUX reads only CLIP's summary, from its last layer");
  if (flags.integer_if_set("tokenizer_max_length", 2) > kClipLength) {
    flags.unneeded("tokenizer_max_length", "FLUX reads a long caption through T5, up to --max_sequence_length");
  }
}

} // namespace

FamilySpec flux_spec() {
  const char* modulation = "double_blocks.0.img_mod.lin.weight";
  const std::vector<Location> transformer = {{"", flux_keys, modulation},
                                             {kDenoiserPrefix, flux_keys, modulation},
                                             {"", same_keys, "time_text_embed.text_embedder.linear_1.weight"}};
  const Location clip{"text_encoders.clip_l.transformer.", same_keys, kClipNorm};
  const char* t5_norm = "encoder.final_layer_norm.weight";
  const std::vector<Location> t5 = {{"text_encoders.t5xxl.transformer.", same_keys, t5_norm}, {"", same_keys, t5_norm}};
  return {.id = "flux",
          .title = "FLUX",
          .hub_tag = "flux",
          .pipeline = "Flux",
          .parts = {{"transformer", "FluxTransformer2DModel", transformer, describe_flux, "lora_unet_"},
                    vae_spec({{"sample_size", 1024}, {"scaling_factor", 0.3611}, {"shift_factor", 0.1159}}),
                    clip_spec("text_encoder", {clip}, "lora_te1_"),
                    {"tokenizer", "CLIPTokenizer"},
                    {"scheduler", "FlowMatchEulerDiscreteScheduler", {}, describe_flow},
                    {"text_encoder_2", "T5EncoderModel", t5, describe_t5, "lora_te2_"},
                    {"tokenizer_2", "T5TokenizerFast"}},
          .controlnet = {"controlnet",
                         "FluxControlNetModel",
                         {{"", same_keys, "controlnet_x_embedder.weight"}},
                         describe_flux},
          .telltale_parts = {"transformer"},
          .recognises = [](json& config) { return config.contains("num_single_layers"); },
          .home =
              [](const Shapes& shapes) {
                return shapes.has(kGuidanceEmbedder) ? "black-forest-labs/FLUX.1-dev"
                                                     : "black-forest-labs/FLUX.1-schnell";
              },
          .controlnet_inherits = {"axes_dims_rope"},
          .usual_dtype = at::kBFloat16,
          .narrow_dtype = at::kBFloat16,
          .exports_denoiser_alone = true,
          .saves_lora_as_trained = true,
          .kohya_has_original_layers = true,
          .header_names = [](bool /*velocity*/) { return std::pair("flux-1-dev", "flux1"); },
          .controlnet_script = Script::ControlNetFlux,
          .lora_script = Script::DreamBoothLoraFlux,
          .lora_targets = {"attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0",                     //
                           "attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj", "attn.to_add_out", //
                           "ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2"},
          .sampling_steps = 28,
          .answer_flags = answer_flux_flags,
          .open =
              [](const ModelSource& source, const FamilyOptions& options) {
                return std::make_unique<FluxFamily>(source, options, Component<FluxTransformer>(source, "transformer"));
              }};
}

} // namespace dt::examples
