#include "examples/train_dreambooth/class_images.h"

#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>

#include "base/files.h"
#include "dt/errors.h"
#include "dt/rehearsal.h"
#include "examples/data/ranks.h"
#include "examples/support/out_of_memory.h"
#include "examples/support/random.h"

namespace dt::examples {
namespace {

// The defaults of diffusers' pipelines.
constexpr std::int64_t kSteps = 50;
constexpr std::int64_t kFluxSteps = 28;
constexpr std::int64_t kRehearsedSteps = 2;

/// The sampler that the model's files name, or failing that the one that validates by default.
diffusion::SamplerKind own_sampler(const ModelSource& source, Console& console) {
  const diffusion::ConfigSource& config = source.part("scheduler").config;
  const std::string name = diffusion::scheduler_class(config);
  std::string obstacle = "dt has no " + name + ".";
  if (const auto kind = diffusion::find_sampler(name)) {
    try {
      const diffusion::Sampler accepted(config, *kind);
      return *kind;
    } catch (const InputError& error) {
      obstacle = error.what();
    }
  }
  console.say("note: class images are drawn with DPM-Solver++: " + obstacle);
  return diffusion::SamplerKind::DpmSolver;
}

/// Collective. Gives a file of rank `owner` to the machines that lack it. Drawn again, it might differ in a bit.
void spread(Engine& engine, const std::filesystem::path& file, int owner) {
  const bool lacking = !is_file(file);
  if (!anywhere(engine, lacking)) {
    return;
  }
  std::string bytes = engine.rank() == owner ? read_file(file) : "";
  std::vector<double> values(bytes.begin(), bytes.end());
  values.resize(static_cast<std::size_t>(engine.all_reduce({static_cast<double>(bytes.size())}, Reduction::Max)[0]));
  values = engine.all_reduce(std::move(values), Reduction::Sum);
  if (lacking && engine.local_rank() == 0) {
    bytes.resize(values.size());
    std::ranges::transform(values, bytes.begin(), [](double value) { return static_cast<char>(value); });
    write_file(file, bytes);
  }
}

} // namespace

ClassImages::ClassImages(const ModelSource& source, const DiffusionOptions& shared, PriorOptions options,
                         Engine& engine, Console& console, Problems& problems)
    : shared_(shared), options_(std::move(options)), engine_(engine), console_(console) {
  list(problems);
  const std::uint64_t stream = derive_seed(shared.training.seed, kClassImages);
  // A run that was stopped may have left gaps among its numbers.
  for (std::size_t number = 0; records_.size() + missing_.size() < options_.count; ++number) {
    const std::uint64_t seed = derive_seed(stream, number);
    const auto file =
        options_.folder / fmt::format("{}-{}.jpg", number, digest_of(fmt::format("{} {}", seed, options_.prompt)));
    if (!is_file(file)) {
      missing_.push_back({file, seed});
    }
  }
  if (!same_everywhere(engine, std::to_string(missing_.size()))) {
    throw InputError(
        fmt::format("--class_data_dir {} holds different numbers of images on different machines. "
                    "Copy the fullest to the others.",
                    options_.folder.string()));
  }
  if (missing_.empty()) {
    return;
  }
  const bool is_flux = source.family() == FamilyKind::Flux;
  steps_ = options_.sampling_steps.value_or(is_flux ? kFluxSteps : kSteps);
  FamilyOptions family{.text = shared.text, .sampling_steps = steps_};
  if (!is_flux) {
    family.sampler = own_sampler(source, console);
  }
  caption_ = pipeline_.emplace(source, shared, family, engine, console).add_caption(options_.prompt);
}

void ClassImages::list(Problems& problems) {
  records_ = read_image_folder({.folder = options_.folder, .flag = "--class_data_dir", .may_be_empty = true}, problems);
  records_.resize(std::min(records_.size(), options_.count));
  for (Record& record : records_) {
    record.captions = {options_.prompt};
  }
}

void ClassImages::generate(const Fit& fit) {
  if (missing_.empty()) {
    return;
  }
  if (!rehearsing()) {
    make_writable_folder(options_.folder, "--class_data_dir");
  }
  pipeline_->encode_captions(fit);
  const SavedPart denoiser = pipeline_->family().denoiser();
  engine_.manage(denoiser.model.module(),
                 {.weights = denoiser.weights, .dtype = options_.dtype, .store_as_fp8 = shared_.fp8_base});
  pipeline_->load_vae(fit);

  std::vector<Missing> share;
  for (std::size_t i = engine_.rank(); i < missing_.size(); i += engine_.world_size()) {
    share.push_back(missing_[i]);
  }
  draw(share, missing_.size(), fit);
  engine_.barrier();
  for (std::size_t i = 0; i < missing_.size() && !rehearsing(); ++i) {
    spread(engine_, missing_[i].file, static_cast<int>(i % engine_.world_size()));
  }
  engine_.barrier();
  pipeline_->release_vae();
  engine_.release(denoiser.model.module());

  if (rehearsing()) {
    for (const Missing& picture : missing_) {
      ImageRef image(picture.file);
      image.set_checked(digest_of(picture.file.string()), {shared_.resolution, shared_.resolution});
      records_.push_back({{image}, {options_.prompt}});
    }
  } else {
    // Listed anew, so that they stand in the order that a later run finds.
    Problems problems;
    list(problems);
    check_records(engine_, console_, {records_}, std::move(problems), pipeline_->check_options());
  }
  missing_.clear();
}

void ClassImages::draw(const std::vector<Missing>& pictures, std::size_t all_ranks_count, const Fit& fit) const {
  const c10::NoGradGuard no_grad;
  Progress progress(console_, "Drawing class images", static_cast<std::int64_t>(all_ranks_count), "image");
  for (std::size_t done = 0; done < pictures.size();) {
    at::Tensor latents;
    repeat_until_it_fits(engine_, [&] {
      std::vector<Noise> sources;
      while (std::ssize(sources) < fit.pictures_at_once && done + sources.size() < pictures.size()) {
        sources.emplace_back(pictures[done + sources.size()].seed);
      }
      latents = pipeline_->sample(std::vector(sources.size(), pipeline_->text(caption_)), sources,
                                  rehearsing() ? kRehearsedSteps : steps_);
    });
    if (rehearsing()) {
      (void)pipeline_->decode(latents.narrow(0, 0, 1));
      return;
    }
    for (const at::Tensor& row : latents.split(1)) {
      Image picture;
      repeat_until_it_fits(engine_, [&] { picture = to_image(pipeline_->decode(row)); });
      write_file(pictures[done++].file, encode_jpeg(picture));
    }
    progress.update(static_cast<std::int64_t>(done * all_ranks_count / pictures.size()));
  }
}

} // namespace dt::examples
