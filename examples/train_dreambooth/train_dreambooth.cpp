#include <ATen/Context.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "base/files.h"
#include "dt/rehearsal.h"
#include "examples/diffusion/trainer.h"
#include "examples/programs.h"
#include "examples/support/random.h"
#include "examples/train_dreambooth/class_images.h"
#include "examples/train_dreambooth/image_set.h"
#include "examples/train_dreambooth/learner.h"
#include "examples/training/output_folder.h"

namespace dt::examples {
namespace {

// A row holds an image of the subject and, under these names, the class image that goes with it.
constexpr std::string_view kClassPrefix = "class/";
constexpr const char* kDropoutSeed = "host/dropout_seed";
static_assert(std::string_view(kDropoutSeed).starts_with(kOnHost));

// These are streams of a draw's seed, after those that ImageSet::example takes.
constexpr std::uint64_t kClassImageStream = 4;
constexpr std::uint64_t kDropoutStream = 5;

FamilyOptions family_options(const DiffusionOptions& shared, const DreamBoothOptions& options) {
  return {.text = shared.text,
          .objective = shared.objective,
          .sampling_steps = shared.validation_prompts.empty() ? 0 : shared.sampling_steps,
          .sampler = options.sampler};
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
    if (options_.crop.buckets) {
      pipeline_.require_side("bucket_reso_steps", options_.crop.buckets->step);
    }
    if (options_.exports && run_.engine.rank() == 0 && !rehearsing() && !dry_run()) {
      make_writable_folder(options_.exports->folder, "--Session_dir");
    }
    read_images();
    instances_->require_unmasked_pixels();
    first_prompt_ = pipeline_.add_captions(run_.options.validation_prompts);
    pipeline_.note_long_captions();
    note_unused_tokens();
    if (options_.crop.buckets) {
      list_buckets();
    }
  }

  [[nodiscard]] std::vector<std::size_t> shape_classes() const override {
    const std::size_t count =
        std::max(instances_->count() * options_.instances.repeats, options_.prior ? options_.prior->count : 0);
    std::map<Size, std::size_t> numbers;
    std::vector<std::size_t> classes(count);
    for (std::size_t sample = 0; sample < count; ++sample) {
      classes[sample] = numbers.emplace(instances_->size(instance_of(sample)), numbers.size()).first->second;
    }
    return classes;
  }

  [[nodiscard]] std::string name_of(std::size_t sample) const override {
    const std::string name = instances_->record(instance_of(sample)).images[0].name();
    return priors_ ? name + " with " + priors_->record(sample % priors_->count()).images[0].name() : name;
  }

  [[nodiscard]] Traits traits() const override {
    Traits traits = shared_traits(instances_->records(), options_.lora.has_value());
    if (options_.lora) {
      traits["--lora_alpha"] = {{fmt::to_string(options_.lora->alpha)}, /*binding=*/true};
    }
    return traits;
  }

  void generate(const MemoryChoices& fit) override {
    if (class_images_) {
      class_images_->generate(fit);
      priors_.emplace(class_images_->records(), CropOptions{.centred = options_.crop.centred}, run_.options, pipeline_);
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
    return learner_.start(settings, fit);
  }

  [[nodiscard]] Tensors example(const Draw& draw) const override {
    Tensors row = instances_->example(instance_of(draw.sample), draw.seed, latents_);
    if (priors_) {
      Tensors prior =
          priors_->example(draw.sample % priors_->count(), derive_seed(draw.seed, kClassImageStream), latents_);
      prior["weight"].mul_(options_.prior->weight);
      if (row.contains("mask")) {
        prior["mask"] = at::ones({1, prior["noise"].size(1), prior["noise"].size(2)});
      }
      for (auto& [name, tensor] : prior) {
        row[std::string(kClassPrefix) + name] = std::move(tensor);
      }
    }
    if (options_.lora && options_.lora->dropout > 0) {
      row[kDropoutSeed] =
          at::full({}, static_cast<std::int64_t>(derive_seed(draw.seed, kDropoutStream) >> 1), at::kLong);
    }
    return row;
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

  void after_step(std::int64_t step, OutputFolder& folder) override {
    const auto& exports = options_.exports;
    if (!exports || rehearsing() || step < exports->first_step ||
        (step - exports->first_step) % exports->interval != 0) {
      return;
    }
    if (run_.engine.rank() == 0) {
      const auto run = std::filesystem::weakly_canonical(run_.options.training.output_dir).filename();
      const auto file = exports->folder / fmt::format("{}_step_{}.safetensors", run.string(), step);
      try {
        folder.make_way(exports->folder, {file.filename(), file.stem()});
        learner_.export_to(file);
        run_.console.say("Exported " + file.string());
      } catch (const std::runtime_error& error) { // A full disk, for example, should not cost the run.
        run_.console.say(fmt::format("note: step {} could not be exported: {}", step, error.what()));
      }
    }
    run_.engine.barrier();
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

 private:
  void read_images() {
    Problems problems;
    std::vector<Record> records = read_instances(options_.instances, problems, run_.console);
    std::vector<std::span<Record>> lists = {records};
    if (options_.prior) {
      lists.emplace_back(class_images_.emplace(run_, *options_.prior, problems).records());
    }
    CheckOptions check = pipeline_.check_options();
    check.sizes_shape_tensors = options_.crop.buckets || !options_.crop.centred;
    check_records(run_.engine, run_.console, lists, std::move(problems), check);
    instances_.emplace(std::move(records), options_.crop, run_.options, pipeline_);
  }

  void note_unused_tokens() const {
    for (const AddedToken& added : options_.text.tokens) {
      const auto mentions = [&](const std::string& caption) { return caption.find(added.token) != std::string::npos; };
      if (std::ranges::none_of(instances_->records(),
                               [&](const Record& record) { return std::ranges::any_of(record.captions, mentions); })) {
        run_.console.say(fmt::format(R"(note: no caption holds "{}", so that token learns nothing.)", added.token));
      }
    }
  }

  void list_buckets() const {
    std::map<Size, std::size_t> counts;
    for (std::size_t i = 0; i < instances_->count(); ++i) {
      ++counts[instances_->size(i)];
    }
    std::string list;
    for (const auto& [size, count] : counts) {
      list += fmt::format("{}{} of {}x{}", list.empty() ? "" : ", ", count, size.width, size.height);
    }
    run_.console.say("Images in each bucket: " + list + ".");
  }

  [[nodiscard]] std::size_t instance_of(std::size_t sample) const {
    return sample / options_.instances.repeats % instances_->count();
  }

  /// For each row, the loss of its image plus that of its class image.
  [[nodiscard]] at::Tensor losses(const Tensors& batch, std::int64_t step) const {
    Tensors own;
    Tensors prior;
    for (const auto& [name, tensor] : batch) {
      if (name.starts_with(kClassPrefix)) {
        prior[name.substr(kClassPrefix.size())] = tensor;
      } else if (name != kDropoutSeed) {
        own[name] = tensor;
      }
    }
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
       .script_for = [](const FamilySpec& family,
                        const Flags& flags) { return flags.given("rank") ? family.lora_script : Script::DreamBooth; },
       .read = read_dreambooth_task});
}

} // namespace dt::examples
