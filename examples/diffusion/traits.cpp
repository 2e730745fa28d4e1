#include <c10/util/accumulate.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>

#include "examples/diffusion/files/layout.h"
#include "examples/diffusion/models/config_file.h"
#include "examples/diffusion/task.h"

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

/// Adds the traits of the tokenizers, and of the other parts' configs.
void add_settings(const ModelSource& source, Traits& traits) {
  for (const PartSpec& spec : source.family().parts) {
    const Part& part = source.part(spec.name);
    Trait& trait = traits[fmt::format("settings in the base model's {}", part.name)];
    if (kind_of(part.name) == PartKind::Tokenizer) {
      trait.forms = {part.digest()};
      continue;
    }
    nlohmann::json config = diffusion::read_json_object(part.config, config_name(part.name));
    // These tell only where and how the part was saved.
    for (const char* key : {"_name_or_path", "_diffusers_version", "transformers_version", "torch_dtype", "dtype"}) {
      config.erase(key);
    }
    trait.forms = {digest_of(config.dump())};
    if (part.name == "scheduler" && source.family().has_prediction_type) {
      traits["--prediction_type"] = {{config["prediction_type"] == "v_prediction" ? "v_prediction" : "epsilon"},
                                     /*binding=*/true};
    }
  }
}

const char* precision_name(at::ScalarType dtype) {
  if (dtype == at::kFloat) {
    return "no";
  }
  return dtype == at::kHalf ? "fp16" : "bf16";
}

} // namespace

Traits DiffusionTask::shared_traits(bool denoiser_is_frozen) const {
  const Family& family = pipeline_.family();
  Traits traits;
  const auto add_model = [&](const SavedPart& part, bool binding) {
    traits[fmt::format("weights in the base model's {}", part.name)] = {fingerprints_of(part.weights), binding};
  };
  add_model(family.denoiser, denoiser_is_frozen);
  add_model(family.vae.saved(), false);
  for (const TextEncoder& encoder : family.text_encoders) {
    add_model(encoder.part, false);
  }
  add_settings(run_.source, traits);
  traits["--mixed_precision"] = {{precision_name(run_.engine.dtype())}};

  std::string images;
  std::string captions;
  for (const Record& record : samples_.trained) {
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
  traits["--resolution"] = {{fmt::to_string(run_.options.resolution)}}; // The flag may spell it in several ways.
  return traits;
}

} // namespace dt::examples
