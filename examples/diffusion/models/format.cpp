#include "examples/diffusion/models/format.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>

#include "base/files.h"
#include "dt/errors.h"

namespace dt::diffusion {
namespace {

namespace fs = std::filesystem;

/// Integers, and 8-bit floats that come with a scale, would give wrong values if they were just cast.
bool is_quantised(const Weights& files, const std::string& key) {
  const std::string layer = key.substr(0, key.rfind('.'));
  return !c10::isFloatingType(files.at(key).dtype) || files.contains(layer + ".weight_scale") ||
         files.contains(layer + ".scale_weight");
}

} // namespace

Weights select_parameters(const Weights& files, const std::vector<ParameterShape>& parameters, const Alias& alias,
                          const fs::path& source) {
  Weights weights;
  // This holds each file's first fault, and how many it has.
  std::map<std::string, std::pair<std::string, int>> faults;
  const auto note = [&](const std::string& file, const std::string& fault) {
    ++faults.try_emplace(file, fault, 0).first->second.second;
  };
  for (const auto& [name, shape] : parameters) {
    const std::string key = files.contains(name) || !alias ? name : alias(name);
    if (!files.contains(key)) {
      note({}, fmt::format("the weights in {} lack \"{}\". They must be those that the model's config describes.",
                           source.string(), name));
      continue;
    }
    const StoredTensor& tensor = files.at(key);
    if (is_quantised(files, key)) {
      note(tensor.origin,
           fmt::format("{}: \"{}\" is quantised. Use the model's fp32, bf16 or fp16 weights.", tensor.origin, key));
    } else if (tensor.shape != shape) {
      note(tensor.origin,
           fmt::format("{}: \"{}\" has shape {}, but {} makes it {}. Use files of one model.", tensor.origin, key,
                       tensor.shape, fs::is_directory(source) ? "config.json" : "the rest of the model", shape));
    }
    weights.set(name, tensor);
  }
  std::vector<std::string> lines;
  for (const auto& [file, fault] : faults) {
    lines.push_back(fault.first + (fault.second > 1 ? fmt::format(" Tensors at fault: {}.", fault.second) : ""));
  }
  if (!lines.empty()) {
    throw InputError(fmt::format("{}", fmt::join(lines, "\n")));
  }
  return weights;
}

void save_folder(const Format& format, const Weights& weights, const fs::path& folder, const std::string& variant) {
  const std::string file = format.stem + (variant.empty() ? "" : "." + variant) + ".safetensors";
  weights.save(folder / file);
  // The libraries put the variant before an index's last extension.
  if (const fs::path index = folder / (file + ".index.json"); !variant.empty() && is_file(index)) {
    fs::rename(index, folder / fmt::format("{}.safetensors.index.{}.json", format.stem, variant));
  }
  dt::write_file(folder / "config.json", format.config);
}

} // namespace dt::diffusion
