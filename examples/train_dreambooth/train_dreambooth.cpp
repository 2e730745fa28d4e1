#include <ATen/Context.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>
#include <mutex>

#include "examples/diffusion/trainer.h"
#include "examples/programs.h"
#include "examples/support/random.h"
#include "examples/train_dreambooth/class_images.h"
#include "examples/train_dreambooth/image_set.h"
#include "examples/train_dreambooth/learner.h"

namespace dt::examples {
namespace {

// A row holds an image of the subject and, under these names, the class image that goes with it.
constexpr std::string_view kClassPrefix = "class/";
constexpr const char* kDropoutSeed = "host/dropout_seed";
static_assert(std::string_view(kDropoutSeed).starts_with(kOnHost));

// These are streams of a draw's seed, beside those that ImageSet::example takes.
constexpr std::uint64_t kClassImageStream = 4;
constexpr std::uint64_t kDropoutStream = 5;

FamilyOptions family_options(const DiffusionOptions& shared, const DreamBoothOptions& options) {
  return {.text = shared.text,
          .objective = shared.objective,
          .sampling_steps = shared.validation_prompts.empty() ? 0 : shared.sampling_steps,
          .sampler = options.sampler,
          .negative_prompt = shared.negative_prompt};
}

void seed_default_generator(at::Device device, std::uint64_t seed) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(seed);
}

/// Trains the whole model, or a LoRA, on a subject.
class DreamBoothTask final : public DiffusionTask {
 public:
  DreamBoothTask(const RunContext& run, const DreamBoothOptions& options)
      : DiffusionTask(run, family_options(run.options, options)),
        options_(options),
        learner_(run, options_, pipeline_) {
    read_images();
    instances_->require_unmasked_pixels();
    note_opaque_images();
    first_prompt_ = pipeline_.add_captions(run_.options.validation_prompts);
    pipeline_.note_captions();
    note_unused_tokens();
    run_.console.say(learner_.describe());
    learner_.find_trigger(samples_.trained);
  }

  [[nodiscard]] std::vector<std::size_t> shape_classes() const override {
    std::vector<Size> sizes(std::max(samples_.epoch.size(), options_.prior ? options_.prior->count : 0));
    for (std::size_t sample = 0; sample < sizes.size(); ++sample) {
      sizes[sample] = instances_->size(instance_of(sample));
    }
    return classes_of(sizes);
  }

  [[nodiscard]] std::string name_of(std::size_t sample) const override {
    const std::string name = instances_->record(instance_of(sample)).images[0].name();
    return priors_ ? name + " with " + priors_->record(sample % priors_->count()).images[0].name() : name;
  }

  [[nodiscard]] Traits traits() const override {
    Traits traits = shared_traits(options_.lora.has_value());
    if (options_.lora) {
      traits["--lora_alpha"] = {{fmt::to_string(options_.lora->alpha)}, /*binding=*/true};
      traits["convolutions from --network_weights"] = {{learner_.earlier().frozen_digest()}, /*binding=*/true};
    }
    return traits;
  }

  void generate(const MemoryChoices& fit) override {
    if (class_images_) {
      class_images_->generate(fit);
      priors_.emplace(class_images_->records(), CropOptions{.centred = options_.crop.centred},
                      Buckets({}, run_.options.resolution), /*varies_captions=*/false, run_.options, pipeline_);
    }
  }

  [[nodiscard]] Traits generated_traits() const override {
    std::string images;
    for (std::size_t i = 0; priors_ && i < priors_->count(); ++i) {
      images += priors_->record(i).images[0].key({}, Filter::Lanczos);
    }
    return {{"class images", {{digest_of(images)}}}};
  }

  void encode(const MemoryChoices& fit) override {
    std::vector<FramedImage> images;
    instances_->list_for_encoding(images);
    held_out_->list_for_encoding(images);
    if (priors_) {
      priors_->list_for_encoding(images);
    }
    if (!images.empty()) {
      latents_ = pipeline_.encode_images(images, fit);
    }
    pipeline_.encode_captions(fit);
  }

  [[nodiscard]] Optimizer start(const OptimizerOptions& settings, const MemoryChoices& fit) override {
    const bool crops_vary = instances_->crops_vary() || (priors_ && priors_->crops_vary());
    if (crops_vary) {
      run_.console.say("Crops are random, so each step encodes its images. With --center_crop they would be cached.");
    }
    run_.console.say("Loading the model.");
    if (crops_vary || !run_.options.validation_prompts.empty()) {
      pipeline_.load_vae(fit);
    }
    pipeline_.load_text_encoders();
    return learner_.start(settings, fit);
  }

  [[nodiscard]] Tensors example(const Draw& draw) const override {
    Tensors row = instances_->example(instance_of(draw.sample), draw.seed, latents_);
    fill_mask(row);
    if (priors_) {
      Tensors prior =
          priors_->example(draw.sample % priors_->count(), derive_seed(draw.seed, kClassImageStream), latents_);
      prior["weight"].mul_(options_.prior->weight);
      fill_mask(prior);
      add_prior(row, prior);
    }
    if (options_.lora && options_.lora->dropout > 0) {
      row[kDropoutSeed] =
          at::full({}, static_cast<std::int64_t>(derive_seed(draw.seed, kDropoutStream) >> 1), at::kLong);
    }
    return row;
  }

  [[nodiscard]] Tensors cues(const Draw& draw) const override {
    const Family& family = pipeline_.family();
    Tensors row = family.cues(instances_->draws(instance_of(draw.sample), draw.seed, latents_));
    if (priors_) {
      add_prior(row, family.cues(priors_->draws(draw.sample % priors_->count(),
                                                derive_seed(draw.seed, kClassImageStream), latents_)));
    }
    return row;
  }

  [[nodiscard]] Tensors precompute(const Tensors& cues) const override {
    auto [own, prior] = split_priors(cues);
    if (prior.empty()) {
      return pipeline_.family().precompute(own);
    }
    Tensors results;
    for (const auto& [name, both] : pipeline_.family().precompute(concatenate(std::move(own), prior))) {
      const std::vector<at::Tensor> halves = both.chunk(2);
      results[name] = halves[0];
      add_prior(results, {{name, halves[1]}});
    }
    return results;
  }

  [[nodiscard]] at::Tensor loss(const Tensors& batch, std::int64_t step) const override {
    const auto seeds = batch.find(kDropoutSeed);
    if (seeds == batch.end()) {
      return losses(batch, step).mean();
    }
    // The loss is taken row by row, so that what a sample drops does not depend on the others in its batch.
    std::vector<at::Tensor> rows;
    for (std::int64_t i = 0; i < seeds->second.size(0); ++i) {
      Tensors row;
      for (const auto& [name, tensor] : batch) {
        row[name] = tensor.narrow(0, i, 1);
      }
      seed_default_generator(run_.engine.device(), seeds->second.const_data_ptr<std::int64_t>()[i]);
      rows.push_back(losses(row, step));
    }
    return at::cat(rows).mean();
  }

  [[nodiscard]] Tensors held_out_row(const HeldOutDraw& draw) const override {
    Tensors row = held_out_->example(draw.image, draw.seed, latents_, draw.level);
    fill_mask(row);
    return row;
  }

  [[nodiscard]] std::vector<ValidationPrompt> validation_prompts() const override {
    return std::vector<ValidationPrompt>(run_.options.validation_prompts.size());
  }
  [[nodiscard]] Tensors prompt_row(std::size_t prompt, Noise& /*source*/) const override {
    return pipeline_.text(first_prompt_ + prompt);
  }

  [[nodiscard]] Weights trained_weights() const override { return learner_.trained_weights(); }
  [[nodiscard]] std::int64_t result_bytes(std::int64_t trained_elements) const override {
    return learner_.result_bytes(trained_elements);
  }
  void save(const std::filesystem::path& folder) const override { learner_.save(folder); }
  void export_to(const std::filesystem::path& file) const override { learner_.export_to(file); }
  [[nodiscard]] std::string what_opens(const std::string& file) const override { return learner_.what_opens(file); }
  void save_for_checkpoint(const std::filesystem::path& folder) const override { learner_.save_for_checkpoint(folder); }

 private:
  void read_images() {
    find_masks();
    std::span<Record> class_records;
    if (options_.prior) {
      class_records = class_images_.emplace(run_, *options_.prior, problems_, notes_).records();
      samples_.description.push_back(fmt::format(R"(Class images: {} from {}, and {} to draw. Their caption is "{}".)",
                                                 class_records.size(), options_.prior->folder.string(),
                                                 options_.prior->count - class_records.size(), options_.prior->prompt));
    }
    check_data(class_records, /*crops_vary=*/!options_.crop.centred);
    instances_.emplace(samples_.trained, options_.crop, buckets_, /*varies_captions=*/true, run_.options, pipeline_);
    held_out_.emplace(samples_.held_out, CropOptions{.centred = true}, buckets_, /*varies_captions=*/false,
                      run_.options, pipeline_);
  }

  void find_masks() {
    bool any = false;
    for (std::vector<Record>* records : {&samples_.trained, &samples_.held_out}) {
      for (Record& record : *records) {
        if (options_.alpha_mask) {
          record.images.push_back(record.images[0].as(Content::Alpha));
        }
        any = any || record.images.size() > 1;
        if (options_.masked_loss && record.images.size() == 1 && !run_.options.samples.folder.overlay_folder) {
          notes_.add("these images have no mask, so all of each counts.", record.images[0].name());
        }
      }
    }
    if (options_.masked_loss && !any && !run_.options.samples.folder.overlay_folder) {
      Flags::refuse("masked_loss",
                    "needs --conditioning_data_dir, the folder of masks, or a STEM-masklabel.png beside each image. "
                    "--alpha_mask needs neither.");
    }
  }

  /// The rows of a batch all have the same tensors, so in a run with masks an image without one gets a white one.
  void fill_mask(Tensors& row) const {
    if ((options_.masked_loss || options_.alpha_mask) && !row.contains("mask")) {
      row["mask"] = at::ones({1, row["noise"].size(1), row["noise"].size(2)});
    }
  }

  void note_opaque_images() const {
    constexpr std::size_t kMostDecoded = 16;
    if (options_.alpha_mask && !instances_->masks_hide_pixels(kMostDecoded)) {
      run_.console.say(
          fmt::format("note: --alpha_mask hides nothing in an opaque image, and the {} of {} that were "
                      "checked are all opaque. --masked_loss takes masks from other files.",
                      std::min(kMostDecoded, instances_->count()), instances_->count()));
    }
  }

  void note_unused_tokens() const {
    for (const AddedToken& added : options_.text.tokens) {
      const auto mentions = [&](const std::string& caption) { return caption.find(added.token) != std::string::npos; };
      if (std::ranges::none_of(samples_.trained,
                               [&](const Record& record) { return std::ranges::any_of(record.captions, mentions); })) {
        run_.console.say(fmt::format(R"(note: no caption holds "{}", so that token learns nothing.)", added.token));
      }
    }
  }

  [[nodiscard]] std::size_t instance_of(std::size_t sample) const {
    return samples_.epoch[sample % samples_.epoch.size()];
  }

  static void add_prior(Tensors& row, const Tensors& prior) {
    for (const auto& [name, tensor] : prior) {
      row[std::string(kClassPrefix) + name] = tensor;
    }
  }

  /// Gives the tensors of the batch's own images, and those of their class images.
  [[nodiscard]] static std::pair<Tensors, Tensors> split_priors(const Tensors& batch) {
    Tensors own;
    Tensors prior;
    for (const auto& [name, tensor] : batch) {
      if (name.starts_with(kClassPrefix)) {
        prior[name.substr(kClassPrefix.size())] = tensor;
      } else if (name != kDropoutSeed) {
        own[name] = tensor;
      }
    }
    return {own, prior};
  }

  /// For each row, the loss of its image plus that of its class image.
  [[nodiscard]] at::Tensor losses(const Tensors& batch, std::int64_t step) const {
    auto [own, prior] = split_priors(batch);
    encode_pixels(own);
    if (prior.empty()) {
      return denoise(own, step);
    }
    encode_pixels(prior);
    if (own.at("clean").sizes() != prior.at("clean").sizes()) {
      const at::Tensor first = denoise(own, step);
      return first.add(denoise(prior, step));
    }
    return denoise(concatenate(std::move(own), prior), step).view({2, -1}).sum(0);
  }

  void encode_pixels(Tensors& batch) const {
    if (const auto pixels = batch.extract("pixels")) {
      batch["clean"] = pipeline_.latents(pipeline_.moments(pixels.mapped()), batch.extract("latent_noise").mapped());
    }
  }

  [[nodiscard]] at::Tensor denoise(Tensors batch, std::int64_t step) const {
    {
      // With no gradient, the optimizer leaves the text encoder alone, weight decay included.
      const c10::AutoGradMode learns(c10::GradMode::is_enabled() && step <= options_.text.last_step);
      pipeline_.finish_text(batch);
    }
    return pipeline_.family().losses(batch);
  }

  DreamBoothOptions options_;
  Learner learner_;
  std::optional<ClassImages> class_images_;
  std::optional<ImageSet> instances_;
  std::optional<ImageSet> held_out_;
  std::size_t first_prompt_ = 0;

  std::optional<ImageSet> priors_; // It is set by generate().
  Entries latents_;                // It is set by encode(), unless all crops vary.
};

TaskMaker read_dreambooth_task(Flags& flags, DiffusionOptions& shared) {
  return [options = read_dreambooth_options(flags, shared)](const RunContext& run) {
    return std::make_unique<DreamBoothTask>(run, options);
  };
}

} // namespace

Program train_dreambooth_program() {
  return make_program(
      {.name = "train_dreambooth",
       .summary = "Teaches FLUX, SD 1, SD 2 or SDXL a subject: the whole model, or with --rank a LoRA.",
       .scripts = {Script::DreamBooth, Script::DreamBoothLora, Script::DreamBoothLoraSdxl, Script::DreamBoothLoraFlux},
       .describe_flags = describe_dreambooth_flags,
       .foreign_flags = ForeignFlags::DreamBooth,
       .script_for =
           [](const FamilySpec& family, const Flags& flags) {
             return flags.given("rank") || flags.given("network_weights") ? family.lora_script : Script::DreamBooth;
           },
       .read = read_dreambooth_task});
}

} // namespace dt::examples
