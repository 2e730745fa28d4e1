#include "examples/diffusion/files/results.h"

#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <limits>

#include "base/files.h"
#include "examples/diffusion/files/layout.h"
#include "examples/diffusion/models/config_file.h"
#include "examples/support/tensors.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kTokenTable = "text_model.embeddings.token_embedding.weight";

json public_settings_of(const Part& part) {
  json config = diffusion::read_json_object(part.config, config_name(part.name));
  config.erase("_name_or_path"); // It is a path on this machine, and the folder may be published.
  return config;
}

const char* type_name(at::ScalarType dtype) {
  if (dtype == at::kHalf) {
    return "float16";
  }
  return dtype == at::kBFloat16 ? "bfloat16" : "float32";
}

/// The source's config is kept, since it has fields that matter to diffusers alone.
void save_model(const Part& source, const SavedPart& part, const fs::path& folder) {
  json config = public_settings_of(source);
  if (part.weights.contains(kTokenTable)) {
    config["vocab_size"] = part.weights.at(kTokenTable).shape[0];
  }
  for (const char* field : {"dtype", "torch_dtype"}) {
    if (config.contains(field)) {
      config[field] = type_name(part.weights.at(part.weights.names().front()).dtype);
    }
  }
  diffusion::save_folder({.config = config.dump(2) + "\n", .stem = stem_of(part.name)}, part.weights, folder, "");
}

void write_files(const SmallFiles& files, const fs::path& folder) {
  for (const auto& [name, bytes] : files) {
    write_file(folder / name, bytes);
  }
}

json entry(const char* library, const json& class_name) {
  return json::array({library, class_name});
}

json none() {
  return json::array({nullptr, nullptr});
}

const SavedPart* find_part(const std::vector<SavedPart>& parts, const std::string& name) {
  const auto found = std::ranges::find(parts, name, &SavedPart::name);
  return found == parts.end() ? nullptr : &*found;
}

void add_original(const FamilySpec& family, const SavedPart& part, Weights& file) {
  const Location& location = family.find(part.name)->locations.front();
  for (const Link& link : links_of(location.scheme, part.model.parameter_shapes())) {
    file.set(location.prefix + link.key, join_original(link, part.weights));
  }
}

} // namespace

void save_pipeline(const ModelSource& source, const std::vector<SavedPart>& parts, const fs::path& folder) {
  const FamilySpec& family = source.family();
  json index = {{"_class_name", family.pipeline + "Pipeline"}};
  for (const PartSpec& spec : family.parts) {
    const std::string& name = spec.name;
    index[name] =
        entry(name.starts_with("text_encoder") || name.starts_with("tokenizer") ? "transformers" : "diffusers",
              spec.class_name);
    if (kind_of(name) == PartKind::Scheduler) {
      json config = public_settings_of(source.part(name));
      write_file(folder / name / config_name(name), config.dump(2) + "\n");
      if (config["_class_name"].is_string()) {
        index[name].back() = config["_class_name"];
      }
    } else if (kind_of(name) == PartKind::Tokenizer) {
      write_files(source.part(name).tokenizer_files, folder / name);
    } else if (const SavedPart* part = find_part(parts, name)) {
      save_model(source.part(name), *part, folder / name);
    } else {
      index[name] = none();
    }
  }
  if (family.has_force_zeros) {
    index["force_zeros_for_empty_prompt"] = source.force_zeros_for_empty_prompt();
  }
  if (family.has_safety_checker) {
    const bool checked = source.safety_checker().has_value();
    if (checked) {
      source.safety_checker()->weights.save(folder / "safety_checker/model.safetensors");
      write_files(source.safety_checker()->configs, folder);
    }
    index["requires_safety_checker"] = checked;
    index["safety_checker"] = checked ? entry("stable_diffusion", "StableDiffusionSafetyChecker") : none();
    index["feature_extractor"] = checked ? entry("transformers", "CLIPImageProcessor") : none();
  }
  write_file(folder / "model_index.json", index.dump(2) + "\n");
}

std::int64_t carried_bytes(const ModelSource& source) {
  std::int64_t bytes = source.safety_checker() ? bytes_of(source.safety_checker()->weights) : 0;
  for (const PartSpec& part : source.family().parts) {
    for (const auto& [file, contents] : source.part(part.name).tokenizer_files) {
      bytes += std::ssize(contents);
    }
  }
  return bytes;
}

void save_single_file(const ModelSource& source, const std::vector<SavedPart>& parts, const fs::path& file) {
  const FamilySpec& family = source.family();
  SaveOptions options{.max_shard_size = std::numeric_limits<std::int64_t>::max()};
  Weights weights;
  const SavedPart* alone = find_part(parts, "controlnet");
  if (alone == nullptr && family.exports_denoiser_alone) {
    alone = find_part(parts, family.denoiser());
  }
  if (alone != nullptr) {
    add_original(family, *alone, weights);
  } else {
    for (const SavedPart& part : parts) {
      add_original(family, part, weights);
    }
    // ComfyUI learns of the schedule from empty tensors, and other programs from the header.
    json scheduler = public_settings_of(source.part("scheduler"));
    const bool velocity = scheduler["prediction_type"] == "v_prediction";
    options.metadata["modelspec.prediction_type"] = velocity ? "v" : "epsilon";
    if (velocity) {
      weights.set("v_pred", StoredTensor::of(at::empty({0})));
    }
    if (scheduler["rescale_betas_zero_snr"] == true) {
      weights.set("ztsnr", StoredTensor::of(at::empty({0})));
    }
  }
  if (family.complete_export != nullptr) {
    family.complete_export(weights);
  }
  weights.save(file, options);
}

void save_embeddings(const std::vector<TokenEmbedding>& tokens, const fs::path& folder) {
  // load_textual_inversion takes one token from a file. The token's own text could not be trusted with a file's name.
  for (std::size_t place = 0; place < tokens.size(); ++place) {
    for (std::size_t encoder = 0; encoder < tokens[place].rows.size(); ++encoder) {
      Weights weights;
      weights.set(tokens[place].token, tokens[place].rows[encoder]);
      weights.save(folder / fmt::format("learned_embeds{}{}.safetensors", encoder == 0 ? "" : "_2",
                                        place == 0 ? "" : fmt::format("-{}", place)));
    }
  }
}

} // namespace dt::examples
