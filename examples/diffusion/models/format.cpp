#include "examples/diffusion/models/format.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <optional>
#include <set>

#include "base/files.h"
#include "dt/errors.h"

namespace dt::diffusion {
namespace {

namespace fs = std::filesystem;

bool present(const fs::path& path) {
  std::error_code error;
  return fs::exists(path, error);
}

std::string single_file(const std::string& stem, const std::string& variant) {
  return variant.empty() ? stem + ".safetensors" : fmt::format("{}.{}.safetensors", stem, variant);
}

/// The libraries put the variant before the last extension, so this is not the index that Weights knows.
std::string variant_index(const std::string& stem, const std::string& variant) {
  return fmt::format("{}.safetensors.index.{}.json", stem, variant);
}

std::optional<Weights> open_variant(const fs::path& folder, const std::string& stem, const std::string& variant) {
  const std::string file = single_file(stem, variant);
  if (present(folder / file) || present(folder / (file + ".index.json"))) {
    return Weights::open(folder / file);
  }
  if (!variant.empty()) {
    const std::string older_index = fmt::format("{}.safetensors.{}.index.json", stem, variant);
    for (const std::string& index : {variant_index(stem, variant), older_index}) {
      if (present(folder / index)) {
        return Weights::open(folder / index);
      }
    }
  }
  return std::nullopt;
}

/// Says what the folder holds in place of the weights that were asked for.
[[noreturn]] void reject_folder(const fs::path& folder, const std::string& stem, const std::string& variant) {
  std::set<std::string> variants;
  std::set<std::string> pickles;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const fs::path extension = entry.path().extension();
    const std::string name = entry.path().stem().string();
    if (extension == ".safetensors" && name.starts_with(stem + ".")) {
      const std::string word = name.substr(stem.size() + 1);
      variants.insert(word.substr(0, word.find("-0"))); // A shard's number follows the variant.
    } else if (extension == ".bin" || extension == ".ckpt" || extension == ".pt" || extension == ".pth") {
      pickles.insert(entry.path().filename().string());
    }
  }
  const std::string missing =
      fmt::format("{} has no {}, whole or in shards with an index", folder.string(), single_file(stem, variant));
  if (!variants.empty() && !variants.contains(variant)) {
    throw InputError(fmt::format("{}. Pass --variant {}.", missing, fmt::join(variants, " or ")));
  }
  if (!pickles.empty()) {
    throw InputError(
        fmt::format("{}, only pickled weights ({}), which dt does not read. Fetch the safetensors files, or load the "
                    "model in Python and write them with save_pretrained.",
                    missing, *pickles.begin()));
  }
  throw InputError(fmt::format("{}. Fetch the model's weights into that folder.", missing));
}

/// Integers, and 8-bit floats that come with a scale, would give wrong values if they were just cast.
bool is_quantised(const Weights& files, const std::string& key) {
  const std::string layer = key.substr(0, key.rfind('.'));
  return !c10::isFloatingType(files.at(key).dtype) || files.contains(layer + ".weight_scale") ||
         files.contains(layer + ".scale_weight");
}

} // namespace

Weights open_files(const fs::path& folder, const std::string& stem, const std::string& variant) {
  for (const std::string& word : {variant, std::string()}) {
    if (std::optional<Weights> weights = open_variant(folder, stem, word)) {
      return std::move(*weights);
    }
  }
  reject_folder(folder, stem, variant);
}

Weights select_parameters(const Weights& files, const std::vector<ParameterShape>& parameters, const Alias& alias,
                          const fs::path& source) {
  Weights weights;
  // For each file its first fault, and how many it has.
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

Weights open_folder(const Format& format, const std::vector<ParameterShape>& parameters, const fs::path& folder,
                    const std::string& variant) {
  return select_parameters(open_files(folder, format.stem, variant), parameters, format.alias, folder);
}

void save_folder(const Format& format, const Weights& weights, const fs::path& folder, const std::string& variant,
                 const SaveOptions& options) {
  fs::create_directories(folder);
  const std::string file = single_file(format.stem, variant);
  weights.save(folder / file, options);
  if (!variant.empty()) {
    const fs::path written = folder / (file + ".index.json");
    const fs::path wanted = folder / variant_index(format.stem, variant);
    if (present(written)) {
      fs::rename(written, wanted);
    } else {
      fs::remove(wanted); // The libraries would prefer an earlier save's index to the new file.
    }
  }
  dt::write_file(folder / "config.json", format.config);
}

} // namespace dt::diffusion
