#include <c10/util/accumulate.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "examples/diffusion/pipeline.h"

namespace dt::examples {
namespace {

/// A small tensor counts whole, and a large one by runs of elements at its start, middle and end.
std::vector<StoredTensor> runs_of(const StoredTensor& tensor) {
  constexpr std::int64_t kRun = 2048;
  const std::int64_t size = c10::multiply_integers(tensor.shape);
  const StoredTensor flat = tensor.reshaped({size});
  if (size <= 3 * kRun) {
    return {flat};
  }
  return {flat.rows(0, kRun), flat.rows((size - kRun) / 2, kRun), flat.rows(size - kRun, kRun)};
}

/// Hashes a sample of every tensor, rounded to each 16-bit type. So a model stays the same when it is moved, saved in
/// another layout, or replaced by its 16-bit variant, but not when something is merged into one of its layers.
std::vector<std::string> fingerprints_of(const Weights& weights) {
  constexpr std::array kTypes = {at::kHalf, at::kBFloat16};
  std::vector<std::string> names = weights.names();
  std::ranges::sort(names);
  std::vector<std::string> forms(kTypes.size());
  for (const std::string& name : names) {
    for (const StoredTensor& run : runs_of(weights.at(name))) {
      const at::Tensor values = run.read();
      for (std::size_t form = 0; form < forms.size(); ++form) {
        const at::Tensor rounded = values.to(kTypes.at(form));
        forms[form] =
            digest_of(forms[form].append(static_cast<const char*>(rounded.const_data_ptr()), rounded.nbytes()));
      }
    }
  }
  return forms;
}

} // namespace

Traits DiffusionTask::shared_traits(std::span<const Record> records, bool denoiser_is_frozen) const {
  const Family& family = pipeline_.family();
  const DiffusionOptions& options = run_.options;
  Traits traits;
  const auto add_model = [&](const SavedPart& part, bool binding) {
    traits[fmt::format("weights in the base model's {}", part.name)] = {fingerprints_of(part.weights), binding};
  };
  add_model(family.denoiser, denoiser_is_frozen);
  add_model(family.vae.saved(), false);
  for (const TextEncoder& encoder : family.text_encoders) {
    add_model(encoder.part, false);
  }

  std::string images;
  std::string captions;
  for (const Record& record : records) {
    for (const ImageRef& image : record.images) {
      images += image.key({}, Filter::Lanczos);
    }
    for (const std::string& caption : record.captions) {
      captions += digest_of(caption);
    }
    captions += '/';
  }
  traits["images"] = {{digest_of(images)}};
  traits["captions or prompts"] = {{digest_of(captions)}};
  traits["--resolution"] = {{fmt::to_string(options.resolution)}};
  traits["--max_sequence_length"] = {{fmt::to_string(options.text.t5_length)}};
  traits["--guidance_scale"] = {{fmt::to_string(options.objective.guidance)}};
  traits["--snr_gamma"] = {{options.objective.snr_gamma ? fmt::to_string(*options.objective.snr_gamma) : "unset"}};
  return traits;
}

} // namespace dt::examples
