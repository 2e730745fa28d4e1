#include "examples/diffusion/models/format.h"

#include <c10/util/accumulate.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <optional>

#include "base/files.h"
#include "dt/errors.h"

namespace dt::diffusion {
namespace {

namespace fs = std::filesystem;

/// Gives a tensor's true values, or nothing if it is quantised in a way that dt does not undo. An 8-bit float may have
/// a scale for the whole weight, for each row, or for each block of a row.
std::optional<StoredTensor> dequantised(const Weights& files, const std::string& key) {
  const StoredTensor& stored = files.at(key);
  const std::string layer = key.substr(0, key.rfind('.'));
  if (!c10::isFloatingType(stored.dtype) || files.contains(key + "_scale_inv")) {
    return std::nullopt;
  }
  const std::string scale_key = files.contains(key + "_scale") ? key + "_scale" : layer + ".scale_weight";
  if (!key.ends_with(".weight") || !files.contains(scale_key)) {
    return stored;
  }
  const StoredTensor& scale = files.at(scale_key);
  const std::int64_t scales = c10::multiply_integers(scale.shape);
  const bool fits = scales == 1 || (scales > 0 && !stored.shape.empty() && scale.shape[0] == stored.shape[0] &&
                                    c10::multiply_integers(stored.shape) % scales == 0);
  // ComfyUI marks its files, and keeps a few of their scaled layers in a wider type.
  const bool scaled = c10::isFloat8Type(stored.dtype) || files.contains("scaled_fp8");
  if (!fits || !scaled || !c10::isFloatingType(scale.dtype)) {
    return std::nullopt;
  }
  const auto read = [stored, scale, scales] {
    const at::Tensor values = stored.read().to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
    values.view({scales, -1}).mul_(scale.read().to(at::kFloat).view({scales, 1}));
    return values;
  };
  return StoredTensor{stored.shape, at::kFloat, read, stored.origin};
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
    const std::optional<StoredTensor> values = dequantised(files, key);
    if (!values) {
      note(tensor.origin, fmt::format("{}: \"{}\" is quantised. Use the model's fp32, bf16, fp16 or fp8 weights.",
                                      tensor.origin, key));
    } else if (tensor.shape != shape) {
      note(tensor.origin,
           fmt::format("{}: \"{}\" has shape {}, but {} makes it {}. Use files of one model.", tensor.origin, key,
                       tensor.shape, fs::is_directory(source) ? "config.json" : "the rest of the model", shape));
    }
    weights.set(name, values.value_or(tensor));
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
