#include "examples/diffusion/files/pipeline_folder.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <set>

#include "base/files.h"
#include "dt/errors.h"
#include "examples/diffusion/files/layout.h"
#include "examples/diffusion/models/config_file.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

/// Says what a folder that is no pipeline may have been meant for.
[[noreturn]] void refuse_folder(const fs::path& folder) {
  std::string hint = "the folder that holds vae/, text_encoder/ and the rest, or a single .safetensors file";
  for (const std::string& name : files_in(folder)) {
    if (name.ends_with(".safetensors") && !name.starts_with(diffusion::kDiffusersStem)) {
      hint += ", such as " + (folder / name).string();
      break;
    }
  }
  throw InputError(fmt::format("{} is missing. Give {} a whole model: {}.", (folder / "model_index.json").string(),
                               kModelFlag, hint));
}

} // namespace

json index_of(const fs::path& folder) {
  const fs::path index = folder / "model_index.json";
  return !folder.empty() && is_file(index) ? diffusion::read_json_object(index) : json::object();
}

const FamilySpec& family_of_folder(const fs::path& folder) {
  json index = index_of(folder);
  std::string name = index["_class_name"].is_string() ? index["_class_name"].get<std::string>() : "";
  if (name.empty()) {
    const FamilySpec* likely = family_by_parts([&](const std::string& part) { return is_folder(folder / part); });
    if (likely == nullptr) {
      refuse_folder(folder);
    }
    name = likely->pipeline + "Pipeline";
  }
  std::vector<const FamilySpec*> candidates;
  std::set<std::string> classes;
  for (const FamilySpec& family : families()) {
    classes.insert(family.pipeline + "Pipeline");
    for (const char* task : {"", "ControlNet", "Img2Img", "Inpaint", "PAG"}) {
      if (name == family.pipeline + task + "Pipeline") {
        candidates.push_back(&family);
      }
    }
  }
  if (candidates.empty()) {
    throw InputError(fmt::format(
        "{}: the model class \"{}\" is not supported. Name a model of {} with {}: its class is {}.",
        (folder / "model_index.json").string(), name, family_titles(), kModelFlag, fmt::join(classes, " or ")));
  }
  try {
    json config = diffusion::read_json_object(folder / candidates.front()->denoiser() / "config.json");
    return choose_family(candidates, config);
  } catch (const InputError&) {
    return *candidates.back(); // All have the same parts, and this file will be reported with the other bad ones.
  }
}

std::optional<SafetyChecker> open_safety_checker(const fs::path& pipeline) {
  if (pipeline.empty()) {
    return std::nullopt;
  }
  try {
    SafetyChecker checker{.weights = open_files(pipeline / "safety_checker", "text_encoder", "")};
    for (const char* name : {"safety_checker/config.json", "feature_extractor/preprocessor_config.json"}) {
      checker.configs[name] = read_file(pipeline / name);
    }
    return checker;
  } catch (const InputError&) {
    return std::nullopt; // Training does not need it, so one that is absent or damaged must not cost the run.
  }
}

} // namespace dt::examples
