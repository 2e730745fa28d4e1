#include <ATen/ops/cat.h>
#include <ATen/ops/zeros_like.h>

#include "examples/diffusion/family.h"
#include "examples/diffusion/models/unet.h"

namespace dt::examples {
namespace {

using diffusion::ClipOutput;
using diffusion::UnetControlNet;
using diffusion::UnetOptions;

// The pipelines' defaults, which the scripts validate with.
constexpr double kGuidance = 7.5;
constexpr double kSdxlGuidance = 5.0;

/// Stable Diffusion 1, 2 and XL.
class UnetFamily final : public Family {
 public:
  UnetFamily(const ModelSource& source, const FamilyOptions& settings)
      : Family(source, settings),
        unet_(source, "unet"),
        schedule_(source.part("scheduler").config),
        is_sdxl_(source.family() == FamilyKind::Sdxl),
        empty_is_zeros_(is_sdxl_ && source.force_zeros_for_empty_prompt()) {
    const UnetOptions& unet = unet_.model.options();
    const std::int64_t text_width = is_sdxl_ ? add_sdxl_encoders(source) : add_encoder(source);
    if (options.controlnet && source.has("controlnet")) {
      const Component<UnetControlNet> saved(source, "controlnet");
      diffusion::check_compatible(saved.model.options(), unet);
      require_equal(saved.part, "conditioning_channels", saved.model.options().conditioning_channels, 3);
      require_equal(saved.part, "the length of conditioning_embedding_out_channels",
                    std::ssize(saved.model.options().conditioning_embedding_out_channels), stem_length());
      controlnet_ = saved.model;
      controlnet_weights_ = saved.weights;
    }
    source.verify();
    require_equal(unet_.part, "in_channels", unet.in_channels, vae.model.options().latent_channels);
    require_equal(unet_.part, "out_channels", unet.out_channels, unet.in_channels);
    require_equal(unet_.part, "cross_attention_dim", unet.cross_attention_dim, text_width);
    if (options.controlnet && !controlnet_) {
      UnetOptions own = unet;
      own.conditioning_embedding_out_channels.resize(stem_length(), own.conditioning_embedding_out_channels.back());
      controlnet_ = build_empty<UnetControlNet>(own);
      controlnet_weights_ = controlnet_->initial_weights(unet_.weights, options.controlnet->seed);
    }
    if (options.sampling_steps > 0) {
      sampler_.emplace(source.part("scheduler").config, options.sampler);
      sampler_->check_steps(options.sampling_steps);
    }
  }

  [[nodiscard]] SavedPart denoiser() const override { return unet_.saved(); }
  [[nodiscard]] SavedPart controlnet() const override { return {"controlnet", *controlnet_, controlnet_weights_}; }

  void set_recompute(bool recompute) const override {
    unet_.model.set_recompute(recompute);
    if (controlnet_) {
      controlnet_->set_recompute(recompute);
    }
  }

  [[nodiscard]] int side_multiple() const override { return static_cast<int>(vae.model.options().downscale()); }
  [[nodiscard]] bool encodes_condition() const override { return false; }
  [[nodiscard]] bool wants_empty_prompt() const override { return !empty_is_zeros_; }
  [[nodiscard]] std::vector<std::string> lora_targets() const override { return {"to_q", "to_k", "to_v", "to_out.0"}; }

  [[nodiscard]] at::Tensor sample(const SamplingInputs& inputs) const override {
    Tensors guided = inputs.batch;
    const at::Tensor& text = guided.at("text");
    const Size size{inputs.resolution, inputs.resolution};
    guided["time_ids"] = upload(time_ids(size, 0, 0, size).repeat({text.size(0), 1}), text.device());
    Tensors unguided = guided;
    for (const char* name : {"text", "text_2", "pooled"}) {
      if (guided.contains(name)) {
        unguided[name] = empty_is_zeros_ ? at::zeros_like(guided[name]) : inputs.empty.at(name);
      }
    }
    // One pass for both halves pages the weights in once.
    const Tensors both = concatenate(std::move(unguided), guided);
    const auto denoise = [&](const at::Tensor& latents, const at::Tensor& timesteps) {
      inputs.pause();
      const auto halves = predict(at::cat({latents, latents}), at::cat({timesteps, timesteps}), both).chunk(2);
      return halves[0].add(halves[1].sub(halves[0]), is_sdxl_ ? kSdxlGuidance : kGuidance);
    };
    return sampler_->sample(denoise, inputs.noise, inputs.steps);
  }

 private:
  /// Each returns the width of the text that the UNet gets.
  std::int64_t add_encoder(const ModelSource& source) {
    const auto last = [](const ClipOutput& output) { return Tensors{{"text", output.last_hidden_state}}; };
    return add_clip(source, "text_encoder", "tokenizer", last).hidden_size;
  }

  std::int64_t add_sdxl_encoders(const ModelSource& source) {
    const auto& first = add_clip(source, "text_encoder", "tokenizer", [](const ClipOutput& output) {
      return Tensors{{"text", output.penultimate_hidden_state}};
    });
    const auto& second = add_clip(source, "text_encoder_2", "tokenizer_2", [](const ClipOutput& output) {
      return Tensors{{"text_2", output.penultimate_hidden_state}, {"pooled", output.projected}};
    });
    const UnetOptions& unet = unet_.model.options();
    require_equal(
        source.part("text_encoder_2"), "projection_dim", second.with_projection ? second.projection_dim : 0,
        unet.projection_class_embeddings_input_dim.value_or(0) - (6 * unet.addition_time_embed_dim.value_or(0)));
    return first.hidden_size + second.hidden_size;
  }

  /// A ControlNet's stem must shrink its image as much as the VAE does.
  [[nodiscard]] std::int64_t stem_length() const { return std::ssize(vae.model.options().block_out_channels); }

  [[nodiscard]] at::Tensor draw_noise(at::IntArrayRef shape, Noise& source) const override {
    return source.normal(shape);
  }

  [[nodiscard]] Level draw_level(Noise& source) const override {
    const std::int64_t timestep = source.below(schedule_.timesteps());
    const std::optional<double>& gamma = options.objective.snr_gamma;
    return {.timestep = static_cast<double>(timestep),
            .level = schedule_.alpha_bar(timestep),
            .weight = gamma ? schedule_.min_snr_weight(timestep, *gamma) : 1};
  }

  [[nodiscard]] at::Tensor error(const Tensors& batch) const override {
    const at::Tensor& clean = batch.at("clean");
    const at::Tensor& noise = batch.at("noise");
    const at::Tensor& level = batch.at("level");
    const at::Tensor noisy = diffusion::NoiseSchedule::add_noise(clean, noise, level);
    return predict(noisy, batch.at("timestep"), batch).sub(schedule_.target(clean, noise, level));
  }

  /// What the UNet predicts, steered if there is a ControlNet, in fp32.
  [[nodiscard]] at::Tensor predict(const at::Tensor& latents, const at::Tensor& timestep, const Tensors& batch) const {
    diffusion::UnetInputs inputs{.latents = latents, .timestep = timestep, .text = batch.at("text")};
    if (is_sdxl_) {
      inputs.text = at::cat({inputs.text, batch.at("text_2")}, 2);
      inputs.pooled = batch.at("pooled");
      inputs.time_ids = batch.at("time_ids");
    }
    diffusion::UnetResiduals residuals;
    if (controlnet_) {
      residuals = controlnet_->forward(inputs, batch.at("condition"));
    }
    return unet_.model.forward(inputs, residuals).to(at::kFloat);
  }

  Component<diffusion::Unet> unet_;
  diffusion::NoiseSchedule schedule_;
  bool is_sdxl_;
  bool empty_is_zeros_;
  std::optional<diffusion::Sampler> sampler_;
  std::optional<UnetControlNet> controlnet_;
  Weights controlnet_weights_;
};

} // namespace

std::unique_ptr<Family> open_unet_family(const ModelSource& source, const FamilyOptions& options) {
  return std::make_unique<UnetFamily>(source, options);
}

} // namespace dt::examples
