#include <fmt/format.h>

#include "dt/errors.h"
#include "examples/diffusion/family.h"
#include "examples/diffusion/models/flux.h"
#include "examples/diffusion/models/t5.h"

namespace dt::examples {
namespace {

using diffusion::FluxControlNet;
using diffusion::FluxOptions;

// diffusers' scripts validate at this guidance, whatever --guidance_scale says.
constexpr double kSamplingGuidance = 3.5;

class FluxFamily final : public Family {
 public:
  FluxFamily(const ModelSource& source, const FamilyOptions& settings)
      : Family(source, settings),
        transformer_(source, "transformer"),
        schedule_(source.part("scheduler").config, options.sampling_steps > 0) {
    const FluxOptions& flux = transformer_.model.options();
    const diffusion::ClipOptions& clip = add_clip(
        source, "text_encoder", "tokenizer", [](const auto& output) { return Tensors{{"pooled", output.pooled}}; });
    text_encoders.back().output_size = clip.hidden_size;
    add_t5(source);
    if (options.controlnet && source.has("controlnet")) {
      const Component<FluxControlNet> saved(source, "controlnet");
      diffusion::check_compatible(saved.model.options(), flux);
      controlnet_ = saved.model;
      controlnet_weights_ = saved.weights;
    }
    source.verify();
    require_equal(transformer_.part, "in_channels", flux.in_channels, flux.out_channels.value_or(flux.in_channels));
    require_equal(vae.part, "4 x latent_channels", 4 * vae.model.options().latent_channels, flux.in_channels);
    require_equal(source.part("text_encoder"), "hidden_size", clip.hidden_size, flux.pooled_projection_dim);
    if (options.controlnet && !controlnet_) {
      build_controlnet(*options.controlnet);
    }
  }

  [[nodiscard]] SavedPart denoiser() const override { return transformer_.saved(); }
  [[nodiscard]] SavedPart controlnet() const override { return {"controlnet", *controlnet_, controlnet_weights_}; }

  void set_recompute(bool recompute) const override {
    transformer_.model.set_recompute(recompute);
    if (controlnet_) {
      controlnet_->set_recompute(recompute);
    }
  }

  [[nodiscard]] int side_multiple() const override { return 2 * static_cast<int>(vae.model.options().downscale()); }
  [[nodiscard]] bool encodes_condition() const override { return true; }
  [[nodiscard]] bool wants_empty_prompt() const override { return false; }

  [[nodiscard]] std::vector<std::string> lora_targets() const override {
    return {"attn.to_q",
            "attn.to_k",
            "attn.to_v",
            "attn.to_out.0",
            "attn.add_q_proj",
            "attn.add_k_proj",
            "attn.add_v_proj",
            "attn.to_add_out",
            "ff.net.0.proj",
            "ff.net.2",
            "ff_context.net.0.proj",
            "ff_context.net.2"};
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
    controlnet_weights_ = controlnet_->initial_weights(transformer_.weights);
  }

  /// Token by token, as diffusers' ControlNet script draws it.
  [[nodiscard]] at::Tensor draw_noise(at::IntArrayRef shape, Noise& source) const override {
    const at::Tensor tokens = source.normal({1, shape[1] * shape[2] / 4, 4 * shape[0]});
    return diffusion::unpack_latents(tokens, shape[1], shape[2]).squeeze(0);
  }

  [[nodiscard]] Level draw_level(Noise& source) const override {
    const TimestepDensity& density = options.objective.timesteps;
    const double sigma = schedule_.training_sigma(density.draw(source));
    return {.timestep = schedule_.timestep(sigma), .level = sigma, .weight = density.weight(sigma)};
  }

  [[nodiscard]] at::Tensor error(const Tensors& batch) const override {
    const at::Tensor& clean = batch.at("clean");
    const at::Tensor& noise = batch.at("noise");
    const at::Tensor noisy = clean.lerp(noise, batch.at("level").view({-1, 1, 1, 1}));
    return velocity(noisy, batch.at("timestep"), batch, options.objective.guidance).sub(noise.sub(clean));
  }

  /// What the transformer predicts, steered if there is a ControlNet, in fp32.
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
    return diffusion::unpack_latents(transformer_.model.forward(inputs, residuals).to(at::kFloat), height, width);
  }

  Component<diffusion::FluxTransformer> transformer_;
  FlowSchedule schedule_;
  std::optional<FluxControlNet> controlnet_;
  Weights controlnet_weights_;
};

} // namespace

std::unique_ptr<Family> open_flux_family(const ModelSource& source, const FamilyOptions& options) {
  return std::make_unique<FluxFamily>(source, options);
}

} // namespace dt::examples
