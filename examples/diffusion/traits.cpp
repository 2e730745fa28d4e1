#include "examples/diffusion/traits.h"

#include <fmt/format.h>

#include <algorithm>

namespace dt::examples {
namespace {

constexpr std::size_t kSampledTensors = 64;

/// By the first rows of tensors from all over the model, rounded to each 16-bit type. So a model stays the same when it
/// is moved, saved in another layout, or replaced by its 16-bit variant.
std::vector<std::string> fingerprints_of(const Weights& weights) {
  std::vector<std::string> names = weights.names();
  std::ranges::sort(names);
  std::vector<at::Tensor> rows;
  const std::size_t count = std::min(kSampledTensors, names.size());
  for (std::size_t index = 0; index < count; ++index) {
    // From both ends of each stretch in turn, since names alternate between biases and weights.
    const std::size_t place = index % 2 == 0 ? index * names.size() / count : ((index + 1) * names.size() / count) - 1;
    const StoredTensor& tensor = weights.at(names[place]);
    rows.push_back((tensor.shape.size() > 1 ? tensor.rows(0, 1) : tensor).read().to(at::kFloat));
  }
  std::vector<std::string> forms;
  for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16}) {
    std::string bytes;
    for (const at::Tensor& row : rows) {
      const at::Tensor rounded = row.to(dtype);
      bytes.append(static_cast<const char*>(rounded.const_data_ptr()), rounded.nbytes());
    }
    forms.push_back(digest_of(bytes));
  }
  return forms;
}

} // namespace

Traits traits_of(const Family& family, const DiffusionOptions& options, std::span<const Record> records,
                 bool denoiser_is_frozen) {
  Traits traits;
  const auto add_model = [&](const SavedPart& part, bool binding) {
    traits[fmt::format("weights in the base model's {}", part.name)] = {fingerprints_of(part.weights), binding};
  };
  add_model(family.denoiser(), denoiser_is_frozen);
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
