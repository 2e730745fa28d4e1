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
          .sampler = diffusion::SamplerKind::UniPc};
}

/// Trains a ControlNet as diffusers' scripts do.
class ControlNetTask final : public DiffusionTask {
 public:
  ControlNetTask(const RunContext& run, const ControlNetOptions& options)
      : DiffusionTask(run, family_options(run.options, options)),
        options_(options),
        family_(pipeline_.family()),
        size_{run.options.resolution, run.options.resolution} {
    read_records();
    for (const Record& record : records_) {
      samples_.push_back(add(record));
    }
    pipeline_.note_poor_framings(encoded_);
    for (const Record& record : validation_records_) {
      validation_.push_back(add(record));
      const ImageRef& image = record.images.back();
      prompts_.push_back({{image.load(centred(image.size(), size_), run_.options.filter)}});
    }
    if (options.empty_prompt_share > 0) {
      empty_caption_ = pipeline_.add_caption("");
    }
    pipeline_.note_long_captions();
  }

  [[nodiscard]] std::vector<std::size_t> shape_classes() const override {
    return std::vector<std::size_t>(samples_.size());
  }
  [[nodiscard]] std::string name_of(std::size_t sample) const override { return records_[sample].images[0].name(); }
  [[nodiscard]] Traits traits() const override { return shared_traits(records_, /*denoiser_is_frozen=*/true); }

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
    return run_.engine.prepare(family_.controlnet->model.module(), settings, {.weights = family_.controlnet->weights});
  }

  [[nodiscard]] Tensors example(const Draw& draw) const override {
    const Sample& sample = samples_[draw.sample];
    Random random(draw.seed);
    const std::size_t caption = sample.first_caption + random.below(records_[draw.sample].captions.size());
    Tensors row = pipeline_.text(random.uniform() < options_.empty_prompt_share ? empty_caption_ : caption);

    // The draws are in the order of diffusers' scripts. All of it is fp32, whatever the models compute in.
    Noise source(draw.seed);
    row["clean"] = pipeline_.draw_latents(latents_(sample.latents), source);
    row["condition"] = draw_condition(sample, source);
    row.merge(family_.draw(row["clean"].sizes(), source));
    row["time_ids"] = time_ids(size_, options_.crop_top, options_.crop_left, size_);
    return row;
  }

  [[nodiscard]] at::Tensor loss(const Tensors& batch, std::int64_t /*step*/) const override {
    return family_.losses(batch).mean();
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
    const SavedPart trained{"controlnet", family_.controlnet->model, trained_weights()};
    trained.model.save(folder, trained.weights, options_.saved_variant);
    if (run_.options.single_file) {
      save_single_file(run_.source, {trained}, folder / kSingleFile);
    }
  }

 private:
  struct Sample {
    FramedImage condition;
    /// These are places in encoded_, and among the pipeline's captions.
    std::size_t latents = 0;
    std::size_t condition_latents = 0;
    std::size_t first_caption = 0;
  };

  void read_records() {
    Problems problems;
    std::vector<Record> all = read_dataset(options_.dataset, problems);
    const std::size_t kept = options_.max_samples.value_or(all.size());
    for (const std::size_t index : random_subset(all.size(), kept, run_.options.training.seed)) {
      records_.push_back(std::move(all[index]));
    }
    for (const auto& [prompt, file] : options_.validation) {
      validation_records_.push_back({{ImageRef(file)}, {prompt}});
    }
    check_records(run_.engine, run_.console, {records_, validation_records_}, std::move(problems),
                  pipeline_.check_options());
  }

  /// A validation record has only the condition.
  Sample add(const Record& record) {
    const auto framed = [&](const ImageRef& image) { return FramedImage{&image, centred(image.size(), size_)}; };
    Sample sample{.condition = framed(record.images.back()), .latents = encoded_.size()};
    if (record.images.size() > 1) {
      encoded_.push_back(framed(record.images.front()));
    }
    if (family_.encodes_condition) {
      sample.condition_latents = encoded_.size();
      encoded_.push_back(sample.condition);
    }
    sample.first_caption = pipeline_.add_captions(record.captions);
    return sample;
  }

  [[nodiscard]] at::Tensor draw_condition(const Sample& sample, Noise& source) const {
    if (family_.encodes_condition) {
      return pipeline_.draw_latents(latents_(sample.condition_latents), source);
    }
    return to_tensor(sample.condition.image->load(sample.condition.framing, run_.options.filter)).add_(1).div_(2);
  }

  ControlNetOptions options_;
  const Family& family_;
  Size size_;

  std::vector<Record> records_;
  std::vector<Record> validation_records_;
  std::vector<Sample> samples_;
  std::vector<Sample> validation_;
  std::vector<ValidationPrompt> prompts_;
  std::size_t empty_caption_ = 0;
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
