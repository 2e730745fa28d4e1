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

constexpr std::int64_t kRehearsedSteps = 2;

/// Collective. Gives a file of rank `owner` to the machines that lack it. Drawn again, it might differ in a bit.
void spread(Engine& engine, const std::filesystem::path& file, int owner) {
  const bool lacking = !is_file(file);
  if (!anywhere(engine, lacking)) {
    return;
  }
  const std::vector<std::string> copies = gather_bytes(engine, engine.rank() == owner ? read_file(file) : "");
  if (lacking && engine.local_rank() == 0) {
    write_file(file, copies[owner]);
  }
}

} // namespace

ClassImages::ClassImages(const RunContext& run, PriorOptions options, Problems& problems, Notes& notes)
    : run_(run), options_(std::move(options)) {
  list(problems, notes);
  const std::uint64_t stream = derive_seed(run.options.training.seed, kClassImages);
  // A run that was stopped may have left gaps among its numbers.
  for (std::size_t number = 0; records_.size() + missing_.size() < options_.count; ++number) {
    const std::uint64_t seed = derive_seed(stream, number);
    const auto file =
        options_.folder / fmt::format("{}-{}.jpg", number, digest_of(fmt::format("{} {}", seed, options_.prompt)));
    if (!is_file(file)) {
      missing_.push_back({file, seed});
    }
  }
  if (!same_everywhere(run.engine, std::to_string(missing_.size()))) {
    throw InputError(
        fmt::format("--class_data_dir {} holds different numbers of images on different machines. "
                    "Copy the fullest to the others.",
                    options_.folder.string()));
  }
  if (missing_.empty()) {
    return;
  }
  steps_ = options_.sampling_steps.value_or(run.source.family().sampling_steps);
  pipeline_.emplace(run, FamilyOptions{.text = run.options.text, .sampling_steps = steps_});
  caption_ = pipeline_->add_caption(options_.prompt);
}

void ClassImages::list(Problems& problems, Notes& notes) {
  records_ = read_image_folder({.folder = options_.folder,
                                .flag = "--class_data_dir",
                                .may_be_empty = true,
                                .why_unread = "for class images, whose caption is --class_prompt"},
                               problems, notes);
  for (std::size_t i = 0; i < records_.size(); ++i) {
    records_[i].captions = {options_.prompt};
    if (i >= options_.count) {
      notes.add("these class images are passed over, since --num_class_images counts no further.",
                records_[i].images[0].name());
    } else if (records_[i].repeats > 1) {
      notes.add("these class images count once each, whatever repeats their folder's name has.",
                records_[i].images[0].name());
    }
  }
  records_.resize(std::min(records_.size(), options_.count));
}

void ClassImages::generate(const MemoryChoices& fit) {
  if (missing_.empty()) {
    return;
  }
  if (!rehearsing()) {
    make_writable_folder(options_.folder, "--class_data_dir");
  }
  pipeline_->encode_captions(fit);
  const SavedPart& denoiser = pipeline_->family().denoiser;
  run_.engine.manage(denoiser.model.module(),
                     {.weights = denoiser.weights, .dtype = options_.dtype, .store_as_fp8 = run_.options.fp8_base});
  pipeline_->load_vae(fit);

  std::vector<Missing> share;
  for (std::size_t i = run_.engine.rank(); i < missing_.size(); i += run_.engine.world_size()) {
    share.push_back(missing_[i]);
  }
  draw(share, missing_.size(), fit);
  run_.engine.barrier();
  for (std::size_t i = 0; i < missing_.size() && !rehearsing(); ++i) {
    spread(run_.engine, missing_[i].file, static_cast<int>(i % run_.engine.world_size()));
  }
  run_.engine.barrier();
  pipeline_->release_vae();
  run_.engine.release(denoiser.model.module());

  if (rehearsing()) {
    for (const Missing& missing : missing_) {
      ImageRef image(missing.file);
      image.set_checked(digest_of(missing.file.string()), {run_.options.resolution, run_.options.resolution});
      records_.push_back({{image}, {options_.prompt}});
    }
  } else {
    // They are listed anew, so that they stand in the order that a later run finds.
    Problems problems;
    Notes said_before;
    list(problems, said_before);
    check_records(run_.engine, run_.console, {records_}, std::move(problems), pipeline_->check_options());
  }
  missing_.clear();
}

void ClassImages::draw(const std::vector<Missing>& images, std::size_t all_ranks_count,
                       const MemoryChoices& fit) const {
  const c10::NoGradGuard no_grad;
  Progress progress(run_.console, "Drawing class images", static_cast<std::int64_t>(all_ranks_count), "image");
  for (std::size_t done = 0; done < images.size();) {
    at::Tensor latents;
    repeat_until_it_fits(run_.engine, [&] {
      std::vector<Noise> sources;
      while (std::ssize(sources) < fit.images_at_once && done + sources.size() < images.size()) {
        sources.emplace_back(images[done + sources.size()].seed);
      }
      latents = pipeline_->sample(std::vector(sources.size(), pipeline_->text(caption_)), sources,
                                  rehearsing() ? kRehearsedSteps : steps_);
    });
    if (rehearsing()) {
      (void)pipeline_->decode(latents.narrow(0, 0, 1));
      return;
    }
    for (const at::Tensor& row : latents.split(1)) {
      Image image;
      repeat_until_it_fits(run_.engine, [&] { image = to_image(pipeline_->decode(row)); });
      write_file(images[done++].file, encode_jpeg(image));
    }
    progress.update(static_cast<std::int64_t>(done * all_ranks_count / images.size()));
  }
}

} // namespace dt::examples
