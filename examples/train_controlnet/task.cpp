#include "examples/train_controlnet/task.h"

#include "examples/diffusion/pipeline.h"
#include "examples/diffusion/traits.h"
#include "examples/support/random.h"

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

class ControlNetTask final : public Task {
 public:
  ControlNetTask(const ModelSource& source, const DiffusionOptions& shared, const ControlNetOptions& options,
                 Engine& engine, Console& console)
      : source_(source),
        shared_(shared),
        options_(options),
        engine_(engine),
        console_(console),
        pipeline_(source, shared, family_options(shared, options), engine, console),
        family_(pipeline_.family()),
        size_{shared.resolution, shared.resolution} {
    say_notes(source, console);
    read_records();
    for (const Record& record : records_) {
      samples_.push_back(add(record));
    }
    for (const Record& record : validation_records_) {
      validation_.push_back(add(record));
      const ImageRef& image = record.images.back();
      prompts_.push_back({{image.load(centred(image.size(), size_), shared.filter)}});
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
  [[nodiscard]] Traits traits() const override {
    return traits_of(family_, shared_, records_, /*denoiser_is_frozen=*/true);
  }

  void encode(const Fit& fit) override {
    latents_ = pipeline_.encode_images(encoded_, fit);
    pipeline_.encode_captions(fit);
  }

  [[nodiscard]] Optimizer start(const AdamW& adamw, const Fit& fit) override {
    console_.say("Loading the model and the ControlNet.");
    family_.set_recompute(fit.recompute);
    const SavedPart denoiser = family_.denoiser();
    engine_.manage(denoiser.model.module(), {.weights = denoiser.weights, .store_as_fp8 = shared_.fp8_base});
    if (!validation_.empty()) {
      pipeline_.load_vae(fit);
    }
    const SavedPart controlnet = family_.controlnet();
    return engine_.prepare(controlnet.model.module(), adamw, {.weights = controlnet.weights});
  }

  [[nodiscard]] Tensors example(const Draw& draw) const override {
    const Sample& sample = samples_[draw.sample];
    Random random(draw.seed);
    const std::size_t caption = sample.first_caption + random.below(records_[draw.sample].captions.size());
    Tensors row = pipeline_.text(random.uniform() < options_.empty_prompt_share ? empty_caption_ : caption);

    // In the order of diffusers' scripts. All of it is fp32, whatever the models compute in.
    Noise source(draw.seed);
    row["clean"] = pipeline_.draw_latents(latents_->read(sample.latents), source);
    row["condition"] = draw_condition(sample, source);
    row.merge(family_.draw(row["clean"].sizes(), source));
    row["time_ids"] = time_ids(size_, options_.crop_top, options_.crop_left, size_);
    return row;
  }

  [[nodiscard]] at::Tensor loss(const Tensors& batch, std::int64_t /*step*/) const override {
    return family_.losses(batch).mean();
  }

  [[nodiscard]] std::vector<ValidationPrompt> validation_prompts() const override { return prompts_; }
  [[nodiscard]] std::int64_t sampling_steps() const override { return shared_.sampling_steps; }

  [[nodiscard]] at::Tensor sample(std::span<const Picture> pictures, std::int64_t steps,
                                  const std::function<void()>& pause) const override {
    std::vector<Tensors> rows;
    std::vector<Noise> sources;
    for (const auto& [prompt, seed] : pictures) {
      // In the order of diffusers' pipeline, so that a seed gives its image.
      rows.push_back(pipeline_.text(validation_[prompt].first_caption));
      rows.back()["condition"] = draw_condition(validation_[prompt], sources.emplace_back(seed));
    }
    return pipeline_.sample(rows, sources, steps, pause);
  }

  [[nodiscard]] at::Tensor decode(const at::Tensor& latents) const override { return pipeline_.decode(latents); }

  [[nodiscard]] Weights trained_weights() const override {
    return engine_.weights(family_.controlnet().model.module(), shared_.saved_dtype);
  }

  [[nodiscard]] std::int64_t result_bytes(std::int64_t trained_elements) const override {
    return bytes_of(trained_elements, shared_.saved_dtype) * (shared_.single_file ? 2 : 1);
  }

  void save(const std::filesystem::path& folder) const override {
    SavedPart trained = family_.controlnet();
    trained.weights = trained_weights();
    trained.model.save(folder, trained.weights, options_.saved_variant);
    if (shared_.single_file) {
      save_single_file(source_, {trained}, folder / kSingleFile);
    }
  }

 private:
  struct Sample {
    FramedImage condition;
    /// Places in encoded_, and among the pipeline's captions.
    std::size_t latents = 0;
    std::size_t condition_latents = 0;
    std::size_t first_caption = 0;
  };

  void read_records() {
    Problems problems;
    std::vector<Record> all = read_dataset(options_.dataset, problems);
    const std::size_t kept = options_.max_samples.value_or(all.size());
    for (const std::size_t index : random_subset(all.size(), kept, shared_.training.seed)) {
      records_.push_back(std::move(all[index]));
    }
    for (const auto& [prompt, file] : options_.validation) {
      validation_records_.push_back({{ImageRef(file)}, {prompt}});
    }
    check_records(engine_, console_, {records_, validation_records_}, std::move(problems), pipeline_.check_options());
  }

  /// A validation record has only the condition.
  Sample add(const Record& record) {
    const auto framed = [&](const ImageRef& image) { return FramedImage{&image, centred(image.size(), size_)}; };
    Sample sample{.condition = framed(record.images.back()), .latents = encoded_.size()};
    if (record.images.size() > 1) {
      encoded_.push_back(framed(record.images.front()));
    }
    if (family_.encodes_condition()) {
      sample.condition_latents = encoded_.size();
      encoded_.push_back(sample.condition);
    }
    sample.first_caption = pipeline_.add_captions(record.captions);
    return sample;
  }

  [[nodiscard]] at::Tensor draw_condition(const Sample& sample, Noise& source) const {
    if (family_.encodes_condition()) {
      return pipeline_.draw_latents(latents_->read(sample.condition_latents), source);
    }
    return to_tensor(sample.condition.image->load(sample.condition.framing, shared_.filter)).add_(1).div_(2);
  }

  const ModelSource& source_;
  const DiffusionOptions& shared_;
  ControlNetOptions options_;
  Engine& engine_;
  Console& console_;
  Pipeline pipeline_;
  const Family& family_;
  Size size_;

  std::vector<Record> records_;
  std::vector<Record> validation_records_;
  std::vector<Sample> samples_;
  std::vector<Sample> validation_;
  std::vector<ValidationPrompt> prompts_;
  std::size_t empty_caption_ = 0;
  std::vector<FramedImage> encoded_;
  std::optional<Entries> latents_;
};

} // namespace

std::unique_ptr<Task> make_controlnet_task(const ModelSource& source, const DiffusionOptions& shared,
                                           const ControlNetOptions& options, Engine& engine, Console& console) {
  return std::make_unique<ControlNetTask>(source, shared, options, engine, console);
}

} // namespace dt::examples
