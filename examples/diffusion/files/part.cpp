#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>

#include "base/safetensors.h"
#include "dt/errors.h"
#include "dt/rehearsal.h"
#include "examples/diffusion/files/layout.h"
#include "examples/diffusion/files/single_file.h"
#include "examples/diffusion/files/source.h"
#include "examples/diffusion/models/config_file.h"

namespace dt::examples {
namespace {

using nlohmann::json;
using Parameters = std::vector<diffusion::ParameterShape>;

/// Gives the type that absent weights most likely have: by the variant, an index, or else the family.
at::ScalarType likely_type(const Part& part, const std::optional<WeightFiles>& files, const Parameters& parameters) {
  if (part.variant == "fp16" || part.variant == "bf16") {
    return part.variant == "fp16" ? at::kHalf : at::kBFloat16;
  }
  if (files && files->names.back().ends_with(".json")) {
    json index = diffusion::read_json_object(part.path / files->names.back());
    double elements = 0;
    for (const auto& parameter : parameters) {
      elements += static_cast<double>(c10::multiply_integers(parameter.shape));
    }
    if (index["metadata"].is_object() && index["metadata"]["total_size"].is_number()) {
      return index["metadata"]["total_size"].get<double>() < 3 * elements ? part.family->narrow_dtype : at::kFloat;
    }
  }
  return part.family->usual_dtype;
}

Weights described(const Parameters& parameters, at::ScalarType dtype, const std::string& origin,
                  const std::string& problem = {}) {
  Weights weights;
  for (const auto& parameter : parameters) {
    const auto read = [shape = parameter.shape, dtype, problem] {
      return problem.empty() ? at::zeros(shape, dtype) : throw InputError(problem);
    };
    StoredTensor tensor{parameter.shape, dtype, read, origin};
    if (problem.empty() && rehearsing()) {
      tensor.read = nullptr; // The planner then takes it for a part of a file, as it will be.
    }
    weights.set(parameter.name, std::move(tensor));
  }
  return weights;
}

Weights open_part(const Part& part, const diffusion::Model& model) {
  if (part.file) {
    return part.file->weights(part.name, model);
  }
  if (part.describe_only) {
    const HubFiles names = files_in(part.path);
    const std::optional<WeightFiles> files = find_weights(names, part.name, part.variant);
    if (files ? !files->complete : std::ranges::none_of(names, is_pickle)) {
      const Parameters parameters = model.parameter_shapes();
      return described(parameters, likely_type(part, files, parameters), part.path);
    }
  }
  return open_folder(part.path, part.name, part.variant, model);
}

} // namespace

Weights Part::open_weights(const diffusion::Model& model) const {
  try {
    return open_part(*this, model);
  } catch (const InputError& error) {
    findings->problems.emplace_back(error.what());
    return described(model.parameter_shapes(), at::kFloat, path, error.what());
  }
}

Digest Part::digest(const Weights& weights) const {
  std::string listing = name + config.text;
  for (const auto& [file_name, bytes] : tokenizer_files) {
    listing += file_name + digest_of(bytes);
  }
  std::set<const InputFile*> seen;
  for (const std::string& tensor : weights.names()) {
    const FileRange* range = file_range_of(weights.at(tensor));
    if (range != nullptr && !rehearsing() && seen.insert(range->file.get()).second) {
      listing += digest_of_file(*range->file);
    }
  }
  return digest_of(listing);
}

} // namespace dt::examples
