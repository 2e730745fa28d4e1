#include "examples/diffusion/task.h"

#include <algorithm>
#include <utility>

#include "dt/rehearsal.h"
#include "examples/support/random.h"

namespace dt::examples {
namespace {

/// A held-out image is measured at so many evenly spaced levels of noise, as in kohya's trainers.
constexpr std::size_t kHeldOutLevels = 4;

} // namespace

DiffusionTask::DiffusionTask(const RunContext& run, const FamilyOptions& family)
    : run_(run),
      pipeline_(run, family),
      buckets_(run.options.buckets, run.options.resolution),
      samples_(read_samples(run.options.samples, run.options.captions, problems_, notes_)) {
  if (run.options.buckets) {
    pipeline_.require_side("bucket_reso_steps", run.options.buckets->step);
  }
}

void DiffusionTask::check_data(std::span<Record> others, bool crops_vary) {
  CheckOptions check = pipeline_.check_options();
  check.sizes_shape_tensors = run_.options.buckets || crops_vary;
  const bool writes = run_.engine.rank() == 0 && !rehearsing();
  for (const auto& lines : {samples_.description, notes_.paragraphs(check.output_dir / "data_notes.txt", writes)}) {
    for (const std::string& line : lines) {
      run_.console.say(line);
    }
  }
  notes_ = {};
  check_records(run_.engine, run_.console, {samples_.trained, samples_.held_out, others}, std::move(problems_), check);
  if (run_.options.buckets) {
    std::vector<Size> sizes;
    for (const Record& record : samples_.trained) {
      sizes.push_back(size_of(record));
    }
    run_.console.say(describe_buckets(sizes));
  }
}

bool DiffusionTask::precomputes() const {
  return pipeline_.family().precomputes() && !cues({0, 0}).empty();
}

std::vector<std::size_t> DiffusionTask::held_out_classes() const {
  std::vector<Size> sizes;
  for (const Record& record : samples_.held_out) {
    sizes.insert(sizes.end(), kHeldOutLevels, size_of(record));
  }
  return classes_of(sizes);
}

Tensors DiffusionTask::held_out_example(std::size_t place) const {
  return held_out_row({.image = place / kHeldOutLevels,
                       .seed = derive_seed(derive_seed(run_.options.samples.held_out_seed, kHeldOutNoise), place),
                       .level = static_cast<double>((place % kHeldOutLevels) + 1) / (kHeldOutLevels + 1)});
}

at::Tensor DiffusionTask::sample(std::span<const ImageRequest> images, std::int64_t steps,
                                 const std::function<void()>& pause) const {
  std::vector<Tensors> rows;
  std::vector<Noise> sources;
  for (const auto& [prompt, seed] : images) {
    rows.push_back(prompt_row(prompt, sources.emplace_back(seed)));
  }
  return pipeline_.sample(rows, sources, steps, pause);
}

} // namespace dt::examples
