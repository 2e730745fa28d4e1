#include <fmt/format.h>

#include "examples/diffusion/trainer.h"
#include "examples/programs.h"
#include "examples/support/random.h"
#include "examples/train_controlnet/demo/demo.h"
#include "examples/train_controlnet/options.h"

namespace dt::examples {
namespace {

FamilyOptions family_options(const DiffusionOptions& shared, const ControlNetOptions& options) {
  return {.text = shared.text,
          .objective = shared.objective,
          .controlnet = NewControlNet{options.double_layers, options.single_layers,
                                      derive_seed(shared.training.seed, kInitialWeights)},
          .sampling_steps = options.validation.empty() ? 0 : shared.sampling_steps,
          .sampler = diffusion::SamplerKind::UniPc,
          .negative_prompt = shared.negative_prompt};
}

/// Trains a ControlNet as diffusers' scripts do.
class ControlNetTask final : public DiffusionTask {
 public:
  ControlNetTask(const RunContext& run, const ControlNetOptions& options)
      : DiffusionTask(run, family_options(run.options, options)), options_(options), family_(pipeline_.family()) {
    for (const auto& [prompt, file] : options_.validation) {
      validation_records_.push_back({{ImageRef(file)}, {prompt}});
    }
    check_data(validation_records_, /*crops_vary=*/false);
    for (const Record& record : samples_.trained) {
      trained_.push_back(add(record, size_of(record), pipeline_.add_trained_captions(record.captions)));
    }
    for (const Record& record : samples_.held_out) {
      held_out_.push_back(add(record, size_of(record), pipeline_.add_captions(record.captions)));
    }
    pipeline_.note_poor_framings(encoded_);
    const Size square{run.options.resolution, run.options.resolution};
    for (const Record& record : validation_records_) {
      const auto [image, framing] =
          validation_.emplace_back(add(record, square, pipeline_.add_captions(record.captions))).condition;
      prompts_.push_back({{image->load(framing, run_.options.filter)}});
    }
    pipeline_.note_captions();
    run_.console.say(run.source.has("controlnet")
                         ? fmt::format("Training: the ControlNet in {}.", run.source.part("controlnet").path.string())
                         : fmt::format("Training: a new ControlNet, copied from the {}.", family_.denoiser.name));
  }

  [[nodiscard]] std::vector<std::size_t> shape_classes() const override {
    std::vector<Size> sizes;
    for (const std::size_t pair : samples_.epoch) {
      sizes.push_back(trained_[pair].condition.framing.size);
    }
    return classes_of(sizes);
  }
  [[nodiscard]] std::string name_of(std::size_t sample) const override {
    return samples_.trained[samples_.epoch[sample]].images[0].name();
  }
  [[nodiscard]] Traits traits() const override { return shared_traits(/*denoiser_is_frozen=*/true); }

  void encode(const MemoryChoices& fit) override {
    latents_ = pipeline_.encode_images(encoded_, fit);
    pipeline_.encode_captions(fit);
  }

  [[nodiscard]] Optimizer start(const OptimizerOptions& settings, const MemoryChoices& fit) override {
    run_.console.say("Loading the model and the ControlNet.");
    family_.set_recompute(fit.recompute);
    run_.engine.manage(family_.denoiser.model.module(),
                       {.weights = family_.denoiser.weights, .store_as_fp8 = run_.options.fp8_base});
    if (!validation_.empty()) {
      pipeline_.load_vae(fit);
    }
    pipeline_.load_text_encoders();
    return run_.engine.prepare(family_.controlnet->model.module(), settings, {.weights = family_.controlnet->weights});
  }

  [[nodiscard]] Tensors example(const Draw& draw) const override {
    const Pair& pair = trained_[samples_.epoch[draw.sample]];
    Random random(draw.seed);
    const std::size_t caption = pair.first_caption + random.below(pair.captions);
    return with_images(pipeline_.drawn_text(caption, random.uniform(), draw.seed), pair, draw.seed, std::nullopt);
  }

  [[nodiscard]] Tensors cues(const Draw& draw) const override { return family_.cues(example(draw)); }
  [[nodiscard]] Tensors precompute(const Tensors& cues) const override { return family_.precompute(cues); }

  [[nodiscard]] Tensors held_out_row(const HeldOutDraw& draw) const override {
    const Pair& pair = held_out_[draw.image];
    const std::size_t caption = pair.first_caption + Random(draw.seed).below(pair.captions);
    return with_images(pipeline_.text(caption), pair, draw.seed, draw.level);
  }

  [[nodiscard]] at::Tensor loss(const Tensors& batch, std::int64_t /*step*/) const override {
    Tensors finished = batch;
    pipeline_.finish_text(finished);
    return family_.losses(finished).mean();
  }

  [[nodiscard]] std::vector<ValidationPrompt> validation_prompts() const override { return prompts_; }

  // The draws are in the order of diffusers' pipeline, so that a seed gives its image.
  [[nodiscard]] Tensors prompt_row(std::size_t prompt, Noise& source) const override {
    Tensors row = pipeline_.text(validation_[prompt].first_caption);
    row["condition"] = draw_condition(validation_[prompt], source);
    return row;
  }

  [[nodiscard]] Weights trained_weights() const override {
    return run_.engine.weights(family_.controlnet->model.module(), run_.options.saved_dtype);
  }

  [[nodiscard]] std::int64_t result_bytes(std::int64_t trained_elements) const override {
    return bytes_of(trained_elements, run_.options.saved_dtype) * (run_.options.single_file ? 2 : 1);
  }

  void save(const std::filesystem::path& folder) const override {
    family_.controlnet->model.save(folder, trained_weights(), options_.saved_variant);
    if (run_.options.single_file) {
      export_to(folder / run_.options.comfy_file(kSingleFile));
    }
  }

  void export_to(const std::filesystem::path& file) const override {
    save_single_file(run_.source, {{"controlnet", family_.controlnet->model, trained_weights()}}, file);
  }

  [[nodiscard]] std::string what_opens(const std::string& file) const override {
    if (file == "config.json") {
      return "the ControlNet's sizes, which diffusers reads with its weights";
    }
    if (!file.starts_with("diffusion_pytorch_model")) {
      return "the ControlNet as one file, for ComfyUI";
    }
    return fmt::format(R"(the ControlNet, for diffusers' {}.from_pretrained("{}"{}))",
                       run_.source.family().controlnet.class_name, run_.options.training.output_dir.string(),
                       options_.saved_variant.empty() ? "" : fmt::format(R"(, variant="{}")", options_.saved_variant));
  }

 private:
  struct Pair {
    FramedImage condition;
    /// These are places in encoded_, and among the pipeline's captions.
    std::size_t latents = 0;
    std::size_t condition_latents = 0;
    std::size_t first_caption = 0;
    std::size_t captions = 0;
  };

  /// A validation record has only the condition.
  Pair add(const Record& record, Size size, std::size_t first_caption) {
    const auto framed = [&](const ImageRef& image) { return FramedImage{&image, centred(image.size(), size)}; };
    Pair pair{.condition = framed(record.images.back()),
              .latents = encoded_.size(),
              .first_caption = first_caption,
              .captions = record.captions.size()};
    if (record.images.size() > 1) {
      encoded_.push_back(framed(record.images.front()));
    }
    if (family_.encodes_condition) {
      pair.condition_latents = encoded_.size();
      encoded_.push_back(pair.condition);
    }
    return pair;
  }

  /// The draws are in the order of diffusers' scripts. All of it is fp32, whatever the models compute in.
  [[nodiscard]] Tensors with_images(Tensors row, const Pair& pair, std::uint64_t seed,
                                    std::optional<double> level) const {
    Noise source(seed);
    const Size size = pair.condition.framing.size;
    row["clean"] = pipeline_.draw_latents(latents_(pair.latents), source);
    row["condition"] = draw_condition(pair, source);
    row.merge(family_.draw(row["clean"].sizes(), source, level));
    row["time_ids"] = time_ids(size, options_.crop_top, options_.crop_left, size);
    return row;
  }

  [[nodiscard]] at::Tensor draw_condition(const Pair& pair, Noise& source) const {
    if (family_.encodes_condition) {
      return pipeline_.draw_latents(latents_(pair.condition_latents), source);
    }
    return to_tensor(pair.condition.image->load(pair.condition.framing, run_.options.filter)).add_(1).div_(2);
  }

  ControlNetOptions options_;
  const Family& family_;

  std::vector<Record> validation_records_;
  std::vector<Pair> trained_;
  std::vector<Pair> held_out_;
  std::vector<Pair> validation_;
  std::vector<ValidationPrompt> prompts_;
  std::vector<FramedImage> encoded_;
  Entries latents_;
};

TaskMaker read_controlnet_task(Flags& flags, DiffusionOptions& shared) {
  shared.training.validate_untrained = demo::is_wanted(flags);
  return [options = read_controlnet_options(flags, shared)](const RunContext& run) {
    return std::make_unique<ControlNetTask>(run, options);
  };
}

} // namespace

Program train_controlnet_program() {
  return make_program(
      {.name = "train_controlnet",
       .summary = "Trains a ControlNet for FLUX, SD 1, SD 2 or SDXL. With no model named, it runs a small demo.",
       .scripts = {Script::ControlNetFlux, Script::ControlNet, Script::ControlNetSdxl},
       .describe_flags = describe_controlnet_flags,
       .script_for = [](const FamilySpec& family, const Flags& /*flags*/) { return family.controlnet_script; },
       .read = read_controlnet_task,
       .amend = demo::amend});
}

} // namespace dt::examples
