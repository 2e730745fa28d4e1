#include "examples/train_controlnet/flux_task.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>
#include <ATen/ops/mse_loss.h>
#include <fmt/format.h>

#include <algorithm>

#include "dt/errors.h"
#include "examples/diffusion/encoders.h"
#include "examples/support/files.h"
#include "examples/support/random.h"

namespace dt::examples {
namespace {

using diffusion::FluxControlNet;
using diffusion::FluxOptions;

// diffusers' script validates at this guidance, whatever --guidance_scale says.
constexpr double kValidationGuidance = 3.5;

struct StartingPoint {
  FluxControlNet model;
  Weights weights;
};

StartingPoint open_controlnet(const ControlNetOptions& options, const FluxPipeline& pipeline) {
  const FluxOptions& base = pipeline.transformer.model.options();
  if (!options.controlnet.empty()) {
    FluxOptions own = FluxControlNet::read_options(options.controlnet);
    own.recompute = options.recompute;
    diffusion::check_compatible(own, base);
    const auto model = build_empty<FluxControlNet>(own);
    return {model, model.open_weights(options.controlnet, options.base.variant)};
  }
  if (options.double_layers > base.num_layers || options.single_layers > base.num_single_layers) {
    throw InputError(
        fmt::format("--num_double_layers {} and --num_single_layers {} ask for more blocks than {} has to "
                    "copy: it has {} and {}. Lower them.",
                    options.double_layers, options.single_layers, pipeline.transformer.folder.string(), base.num_layers,
                    base.num_single_layers));
  }
  FluxOptions own = base;
  own.out_channels.reset();
  own.num_layers = options.double_layers;
  own.num_single_layers = options.single_layers;
  const auto model = build_empty<FluxControlNet>(own);
  return {model, model.initial_weights(pipeline.transformer.weights)};
}

class FluxControlNetTask final : public Task {
 public:
  FluxControlNetTask(const ControlNetOptions& options, Engine& engine, Console& console)
      : options_(options),
        engine_(engine),
        console_(console),
        pipeline_(options.base, !options.validation.empty(), options.recompute),
        controlnet_(open_controlnet(options, pipeline_)),
        decoder_(build_empty<diffusion::Vae>(pipeline_.vae.model.options())),
        latent_side_(options.resolution / decoder_.options().downscale()) {
    const std::int64_t token_side = 2 * decoder_.options().downscale();
    if (options.resolution % token_side != 0) {
      throw InputError(fmt::format("--resolution must be a multiple of {} for this model, such as {}, not {}.",
                                   token_side, (options.resolution / token_side + 1) * token_side, options.resolution));
    }
    list_samples();
    list_validation_cases();
    note_long_captions();
  }

  [[nodiscard]] std::vector<std::size_t> shape_classes() const override {
    return std::vector<std::size_t>(samples_.size());
  }
  [[nodiscard]] std::string name_of(std::size_t sample) const override { return images_[samples_[sample].image]; }

  void encode(const Fit& /*fit*/) override {
    const Encoder encoder(engine_, console_, options_.training.loader_threads);
    const EncoderOptions settings{.cache_dir = options_.training.cache_dir,
                                  .dtype = encoder_dtype(engine_),
                                  .resolution = options_.resolution,
                                  .filter = options_.filter,
                                  .text_length = options_.text_length};
    // Images first: a damaged one should be found before the minutes that T5 takes.
    latents_ = std::make_unique<Encoded>(encode_images(encoder, pipeline_.vae, images_, settings));
    texts_ = std::make_unique<Encoded>(encode_captions(encoder, pipeline_, captions_, settings));
  }

  [[nodiscard]] Optimizer start(const AdamW& adamw, const Fit& /*fit*/) override {
    console_.say("Loading the transformer and the ControlNet.");
    engine_.manage(pipeline_.transformer.model.module(), {.weights = pipeline_.transformer.weights});
    if (!validation_.empty()) {
      engine_.manage(decoder_.module(), {.weights = pipeline_.vae.weights, .dtype = encoder_dtype(engine_)});
    }
    image_ids_ = diffusion::image_ids(latent_side_, latent_side_, engine_.device());
    return engine_.prepare(controlnet_.model.module(), adamw, {.weights = controlnet_.weights});
  }

  [[nodiscard]] Tensors example(const Draw& draw) const override {
    const Sample& pair = samples_[draw.sample];
    Random random(draw.seed);
    const std::size_t caption = pair.first_caption + random.below(pair.caption_count);
    Tensors row = texts_->read(random.uniform() < options_.empty_prompt_share ? empty_caption_ : caption);

    // In the order of diffusers' script. All of it is fp32, whatever the models compute in.
    Noise source(draw.seed);
    const at::Tensor clean = draw_tokens(pair.image, source);
    row["condition"] = draw_tokens(pair.condition, source);
    const at::Tensor noise = source.normal(clean.sizes());
    const double sigma = pipeline_.schedule.training_sigma(options_.timesteps.draw(source));
    row["noisy"] = clean.lerp(noise, sigma);
    row["target"] = noise - clean;
    row["timestep"] = at::full({}, pipeline_.schedule.timestep(sigma), at::kFloat);
    return row;
  }

  [[nodiscard]] at::Tensor loss(const Tensors& batch, std::int64_t /*step*/) const override {
    return at::mse_loss(velocity(batch, options_.guidance), batch.at("target"));
  }

  [[nodiscard]] std::vector<ValidationPrompt> validation_prompts() const override { return prompts_; }
  [[nodiscard]] std::int64_t sampling_steps() const override { return options_.sampling_steps; }

  [[nodiscard]] at::Tensor sample(std::span<const Picture> pictures, std::int64_t steps) const override {
    std::vector<Tensors> rows;
    for (const auto& [prompt, seed] : pictures) {
      // In the order and the shapes of diffusers' pipeline, so that a seed gives its picture.
      Noise source(seed);
      Tensors& row = rows.emplace_back(texts_->read(validation_[prompt].first_caption));
      row["condition"] = draw_tokens(validation_[prompt].condition, source);
      row["noisy"] = diffusion::pack_latents(source.normal(latent_shape())).squeeze(0);
    }

    Tensors batch = upload(stack(rows), engine_.device());
    at::Tensor& tokens = batch["noisy"];
    const std::vector<double> sigmas = pipeline_.schedule.sampling_sigmas(steps, tokens.size(1));
    for (std::size_t i = 0; i + 1 < sigmas.size(); ++i) {
      batch["timestep"] = tokens.new_full({tokens.size(0)}, pipeline_.schedule.timestep(sigmas[i]));
      tokens = tokens.add(velocity(batch, kValidationGuidance), sigmas[i + 1] - sigmas[i]);
    }
    return diffusion::unpack_latents(tokens, latent_side_, latent_side_);
  }

  [[nodiscard]] at::Tensor decode(const at::Tensor& latents) const override {
    return decoder_.decode(diffusion::denormalize_latents(latents, decoder_.options())).squeeze(0);
  }

  void save(const std::filesystem::path& folder) const override {
    const FluxControlNet& model = controlnet_.model;
    model.save(folder, engine_.weights(model.module(), options_.saved_dtype), options_.saved_variant);
  }

 private:
  /// Places in images_ and captions_.
  struct Sample {
    std::size_t image = 0;
    std::size_t condition = 0;
    std::size_t first_caption = 0;
    std::size_t caption_count = 1;
  };

  void list_samples() {
    const std::vector<Row> rows = read_dataset(options_.dataset);
    const std::size_t kept = options_.max_samples.value_or(rows.size());
    for (const std::size_t index : random_subset(rows.size(), kept, options_.training.seed)) {
      const Row& row = rows[index];
      samples_.push_back({images_.size(), images_.size() + 1, captions_.size(), row.captions.size()});
      images_.insert(images_.end(), row.images.begin(), row.images.end());
      captions_.insert(captions_.end(), row.captions.begin(), row.captions.end());
    }
    if (options_.empty_prompt_share > 0) {
      empty_caption_ = captions_.size();
      captions_.emplace_back();
    }
  }

  void list_validation_cases() {
    for (const auto& [prompt, file] : options_.validation) {
      prompts_.push_back(
          {prompt, {fit_square(decode_image(read_file(file), file), options_.resolution, options_.filter)}});
      validation_.push_back({.condition = images_.size(), .first_caption = captions_.size()});
      images_.push_back(file);
      captions_.push_back(prompt);
    }
  }

  void note_long_captions() const {
    const auto cut = std::ranges::count_if(captions_, [&](const std::string& caption) {
      return pipeline_.t5_tokenizer->count(caption) > options_.text_length;
    });
    if (cut > 0) {
      console_.say(fmt::format("note: captions are cut to --max_sequence_length, {} tokens. That shortens {} of {}.",
                               options_.text_length, cut, captions_.size()));
    }
  }

  [[nodiscard]] std::vector<std::int64_t> latent_shape() const {
    return {1, decoder_.options().latent_channels, latent_side_, latent_side_};
  }

  /// Draws an image's latents from its moments, as [tokens, channels].
  [[nodiscard]] at::Tensor draw_tokens(std::size_t image, Noise& source) const {
    const at::Tensor moments = latents_->read(image).at("moments").to(at::kFloat).unsqueeze(0);
    const at::Tensor latents = diffusion::sample_latents(moments, source.normal(latent_shape()));
    return diffusion::pack_latents(diffusion::normalize_latents(latents, decoder_.options())).squeeze(0);
  }

  /// What the steered transformer predicts, in fp32.
  [[nodiscard]] at::Tensor velocity(const Tensors& batch, double guidance) const {
    const at::Tensor& timestep = batch.at("timestep");
    const diffusion::FluxInputs inputs{.image = batch.at("noisy"),
                                       .image_ids = image_ids_,
                                       .text = batch.at("text"),
                                       .pooled = batch.at("pooled"),
                                       .timestep = timestep,
                                       .guidance = timestep.new_full(timestep.sizes(), guidance)};
    const diffusion::FluxResiduals residuals = controlnet_.model.forward(inputs, batch.at("condition"));
    return pipeline_.transformer.model.forward(inputs, residuals).to(at::kFloat);
  }

  ControlNetOptions options_;
  Engine& engine_;
  Console& console_;
  FluxPipeline pipeline_;
  StartingPoint controlnet_;
  diffusion::Vae decoder_; // The pipeline's VAE is released once it has encoded; this one serves validation.
  std::int64_t latent_side_;

  std::vector<std::filesystem::path> images_;
  std::vector<std::string> captions_;
  std::size_t empty_caption_ = 0;
  std::vector<Sample> samples_;
  std::vector<Sample> validation_;
  std::vector<ValidationPrompt> prompts_;

  // Set by start().
  std::unique_ptr<Encoded> latents_;
  std::unique_ptr<Encoded> texts_;
  at::Tensor image_ids_;
};

} // namespace

std::unique_ptr<Task> make_flux_controlnet_task(const ControlNetOptions& options, Engine& engine, Console& console) {
  return std::make_unique<FluxControlNetTask>(options, engine, console);
}

} // namespace dt::examples
