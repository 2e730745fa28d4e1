#include "examples/training/validation.h"

#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>

#include "base/files.h"
#include "dt/plan.h"
#include "dt/rehearsal.h"
#include "examples/images/sheet.h"
#include "examples/support/out_of_memory.h"
#include "examples/training/output_folder.h"

namespace dt::examples {
namespace {

/// Gives each image's latents, on the CPU.
std::vector<at::Tensor> sample(
    Engine& engine, const Task& task, std::span<const ImageRequest> images, std::size_t at_once, std::int64_t steps,
    const std::function<void()>& pause = [] {}) {
  std::vector<at::Tensor> latents;
  while (latents.size() < images.size()) {
    const auto left = images.subspan(latents.size());
    at::Tensor batch;
    repeat_until_it_fits(
        engine, [&] { batch = task.sample(left.first(std::min(at_once, left.size())), steps, pause).cpu(); },
        [&] { return std::exchange(at_once, (at_once + 1) / 2) > 1; });
    std::ranges::move(batch.split(1), std::back_inserter(latents));
  }
  return latents;
}

at::Tensor decode(Engine& engine, const Task& task, const at::Tensor& latents) {
  at::Tensor pixels;
  repeat_until_it_fits(engine, [&] { pixels = task.decode(latents.to(engine.device())).cpu(); });
  return pixels;
}

} // namespace

std::int64_t images_of_one_rank(const Engine& engine, const Task& task, const TrainingOptions& options) {
  const std::int64_t all = std::ssize(task.validation_prompts()) * options.images_per_prompt;
  return (all + engine.world_size() - 1) / engine.world_size();
}

void try_validation(Engine& engine, const Task& task, const TrainingOptions& options, const MemoryChoices& fit) {
  constexpr std::int64_t kSteps = 2; // Every sampler takes at least so many.
  const std::int64_t count = images_of_one_rank(engine, task, options);
  if (count == 0) {
    return;
  }
  const c10::NoGradGuard no_grad;
  const std::vector<ImageRequest> batch(std::min(count, fit.images_at_once));
  enter_phase(engine, kSampling);
  const at::Tensor latents = sample(engine, task, batch, batch.size(), kSteps).front();
  if (rehearsing()) { // The first steps have filled the cache; these stand for all the others.
    const double steps = static_cast<double>(task.sampling_steps() * count) / static_cast<double>(batch.size());
    enter_phase(engine, kSampling, std::max((steps / kSteps) - 1, 0.0));
    sample(engine, task, batch, batch.size(), kSteps);
  }
  enter_phase(engine, kDecoding, static_cast<double>(count));
  decode(engine, task, latents);
}

std::filesystem::path validate(Engine& engine, const Task& task, const TrainingOptions& options,
                               const MemoryChoices& fit, OutputFolder& output, std::int64_t step,
                               const std::function<void()>& pause) {
  const c10::NoGradGuard no_grad;
  const std::string name = fmt::format("validation/step-{}", step);
  const auto folder = output.path() / name;
  std::vector<std::vector<Image>> groups;
  for (ValidationPrompt& prompt : task.validation_prompts()) {
    groups.push_back(std::move(prompt.references));
  }
  const std::size_t per_prompt = options.images_per_prompt;

  std::vector<std::string> own(groups.size() * per_prompt);
  std::vector<ImageRequest> images;
  for (std::size_t i = engine.rank(); i < own.size(); i += engine.world_size()) {
    images.push_back({i / per_prompt, options.seed + (i % per_prompt)});
  }
  // Ranks take different numbers of steps, so one that has finished keeps meeting the others.
  bool meeting = false;
  const auto meet = [&](bool sampling) {
    meeting = true;
    pause();
    meeting = false;
    return anywhere(engine, sampling);
  };
  enter_phase(engine, kSampling);
  std::vector<at::Tensor> latents;
  const std::exception_ptr failure = failure_of(
      [&] { latents = sample(engine, task, images, fit.images_at_once, task.sampling_steps(), [&] { meet(true); }); });
  if (meeting) { // What `pause` throws, it throws on all ranks.
    std::rethrow_exception(failure);
  }
  while (meet(false)) {
  }
  const auto decode_own = [&] {
    enter_phase(engine, kDecoding);
    for (std::size_t i = 0; i < latents.size(); ++i) {
      own[engine.rank() + (i * engine.world_size())] = encode_png(to_image(decode(engine, task, latents[i])));
    }
  };
  fail_together(engine, failure ? failure : failure_of(decode_own));
  std::vector<std::string> files; // Machines may share no disk, so the images travel to rank 0.
  for (std::size_t i = 0; i < own.size(); ++i) {
    files.push_back(gather_bytes(engine, own[i])[i % engine.world_size()]);
  }
  const auto write = [&] {
    output.make_way(output.path(), {name});
    for (std::size_t i = 0; i < files.size(); ++i) {
      const auto file = folder / fmt::format("{}-{}.png", i / per_prompt, i % per_prompt);
      write_file(file, files[i]);
      groups[i / per_prompt].push_back(ImageFile(files[i], file).decode());
    }
    write_file(folder / "sheet.png", encode_png(contact_sheet(groups)));
  };
  fail_together(engine, engine.rank() == 0 ? failure_of(write) : nullptr);
  return folder / "sheet.png";
}

} // namespace dt::examples
