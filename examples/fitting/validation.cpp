#include "examples/fitting/validation.h"

#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "examples/images/sheet.h"
#include "examples/support/files.h"

namespace dt::examples {
namespace {

/// Gives every rank the picture of the one rank that has it: machines may share no disk.
Image share(Engine& engine, const Image& own) {
  const auto size = engine.all_reduce({1.0 * own.width, 1.0 * own.height}, Reduction::Sum);
  Image image(static_cast<int>(size[0]), static_cast<int>(size[1]));
  std::vector<double> levels(own.pixels.begin(), own.pixels.end());
  levels.resize(image.pixels.size());
  std::ranges::transform(engine.all_reduce(std::move(levels), Reduction::Sum), image.pixels.begin(),
                         [](double level) { return static_cast<std::uint8_t>(level); });
  return image;
}

} // namespace

std::filesystem::path validate(Engine& engine, const Task& task, const TrainingOptions& options, const Fit& fit,
                               std::int64_t step) {
  const c10::NoGradGuard no_grad;
  const auto folder = options.output_dir / "validation" / fmt::format("step-{}", step);
  std::vector<std::vector<Image>> groups;
  for (ValidationPrompt& prompt : task.validation_prompts()) {
    groups.push_back(std::move(prompt.references));
  }
  const std::size_t per_prompt = options.pictures_per_prompt;

  std::vector<Image> own(groups.size() * per_prompt);
  std::map<std::size_t, at::Tensor> latents;
  for (std::size_t next = engine.rank(); next < own.size();) {
    std::vector<std::size_t> places;
    std::vector<Picture> pictures;
    for (; next < own.size() && std::ssize(places) < fit.pictures_at_once; next += engine.world_size()) {
      places.push_back(next);
      pictures.push_back({next / per_prompt, options.seed + (next % per_prompt)});
    }
    const at::Tensor batch = task.sample(pictures, task.sampling_steps()).cpu();
    for (std::int64_t row = 0; row < batch.size(0); ++row) {
      latents[places[row]] = batch.narrow(0, row, 1);
    }
  }
  engine.trim(); // The weight cache leaves room for a training step, and so for sampling; decoding may need more.
  for (const auto& [i, drawn] : latents) {
    own[i] = to_image(task.decode(drawn.to(engine.device())));
  }
  for (std::size_t i = 0; i < own.size(); ++i) {
    Image picture = share(engine, own[i]);
    if (engine.rank() == 0) {
      write_file(folder / fmt::format("{}-{}.png", i / per_prompt, i % per_prompt), encode_png(picture));
      groups[i / per_prompt].push_back(std::move(picture));
    }
  }
  if (engine.rank() == 0) {
    write_file(folder / "sheet.png", encode_png(contact_sheet(groups)));
  }
  return folder / "sheet.png";
}

} // namespace dt::examples
