#include "examples/diffusion/files/source.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>

#include "base/files.h"
#include "dt/errors.h"
#include "dt/rehearsal.h"
#include "examples/diffusion/files/layout.h"
#include "examples/diffusion/files/locate.h"
#include "examples/diffusion/files/single_file.h"
#include "examples/diffusion/models/config_file.h"
#include "examples/diffusion/tokenizers/tokenizer.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kModelFlag = "--pretrained_model_name_or_path";
constexpr const char* kConfigFlag = "--pretrained_config_name_or_path";

json settings_of(const Part& part) {
  return diffusion::read_json_object(part.config, config_name(part.name));
}

json index_of(const fs::path& folder) {
  const fs::path index = folder / "model_index.json";
  return !folder.empty() && is_file(index) ? diffusion::read_json_object(index) : json::object();
}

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

/// Training needs nothing of the index, so a folder without one is judged by its parts.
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

SmallFiles read_tokenizer_files(const fs::path& folder) {
  SmallFiles files;
  for (const std::string& name : files_in(folder)) {
    if (is_tokenizer_file(name)) {
      files[name] = read_file(folder / name);
    }
  }
  return files;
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

[[noreturn]] void report(const std::vector<std::string>& problems) {
  std::vector<std::string> lines;
  for (const std::string& problem : problems) {
    for (std::size_t start = 0; start < problem.size();) {
      std::string line = problem.substr(start, problem.find('\n', start) - start);
      start += line.size() + 1;
      if (std::ranges::find(lines, line) == lines.end()) {
        lines.push_back(std::move(line));
      }
    }
  }
  throw InputError(lines.size() == 1 ? lines[0]
                                     : fmt::format("the model's files have {} faults:\n  {}", lines.size(),
                                                   fmt::join(lines, "\n  ")));
}

} // namespace

/// Finds every part of a request, and gives it to the source.
class ModelSource::Finder {
 public:
  Finder(const ModelRequest& request, ModelSource& source)
      : request_(request), source_(source), describe_only_(request.describe_only || dry_run() || rehearsing()) {
    const auto replace = [&](const char* name, const std::string& text, const char* flag) {
      if (!text.empty()) {
        replacements_[name] = named(text, flag);
      }
    };
    replace("vae", request.vae, "--pretrained_vae_model_name_or_path");
    replace("text_encoder", request.text_encoder, "--train_only_unet");
    replace("tokenizer", request.tokenizer, "--tokenizer_name");
    replace("controlnet", request.controlnet, "--controlnet_model_name_or_path");

    ModelName model = named(request.model, kModelFlag);
    model.hub.revision = request.hub.revision;
    const fs::path path = locate_pipeline(model, wanted_of_any_family());
    if (!request.hub.revision.empty() && (is_folder(request.model) || is_file(request.model))) {
      source_.note("--revision has no effect: the model is a local one, which holds one revision.");
    }
    if (is_folder(path)) {
      find_in_folder(path);
    } else {
      find_in_file(path);
    }
    for (const auto& [name, replacement] : replacements_) {
      find_replacement(name, replacement);
    }
    // A family that has no such setting refuses the flag.
    if (!request.prediction_type.empty() && family().has_prediction_type) {
      change("scheduler", [&](json& config) { config["prediction_type"] = request.prediction_type; });
    }
    check();
    source.force_zeros_ = family().has_force_zeros && index_of(folder_)["force_zeros_for_empty_prompt"] != false;
    if (family().has_safety_checker) {
      source.safety_checker_ = open_safety_checker(folder_);
    }
  }

 private:
  [[nodiscard]] ModelName named(const std::string& text, const std::string& flag) const {
    return {.text = text,
            .flag = flag,
            .hub = {.token = request_.hub.token, .cache_dir = request_.hub.cache_dir},
            .variant = request_.variant,
            .weights = !describe_only_};
  }

  [[nodiscard]] const FamilySpec& family() const { return source_.family(); }

  [[nodiscard]] WantedParts wanted_of_any_family() const {
    WantedParts wanted;
    for (const FamilySpec& any : families()) {
      for (const PartSpec& part : any.parts) {
        if (!replacements_.contains(part.name)) {
          wanted.parts.insert(part.name);
        }
      }
    }
    if (!request_.vae.empty()) {
      wanted.configs = {"vae"}; // A lone VAE file takes its scale from there.
    }
    return wanted;
  }

  Part& add(const std::string& name, const fs::path& path, diffusion::ConfigSource config) {
    return parts_[name] = {name, std::move(config), path, "", &family(), describe_only_, source_.findings_};
  }

  void add_folder(const std::string& name, const fs::path& path) {
    Part& part = add(name, path, path);
    if (kind_of(name) == PartKind::Model) {
      const auto files = find_weights(files_in(path), name, request_.variant);
      part.variant = files ? files->variant : request_.variant;
    }
  }

  void add_file(const std::string& name, const std::shared_ptr<const SingleFile>& file, json config) {
    file->describe(name, family(), config);
    add(name, file->path(), {fmt::format("{} ({})", file->path().string(), name), config.dump(2) + "\n"}).file = file;
  }

  void find_in_folder(const fs::path& path) {
    source_.family_ = &family_of_folder(path);
    folder_ = path;
    for (const PartSpec& part : family().parts) {
      add_folder(part.name, path / part.name);
    }
    if (!request_.config.empty()) {
      source_.note(fmt::format("{} has no effect: the model is a folder, with configs of its own.", kConfigFlag));
    }
  }

  void find_in_file(const fs::path& path) {
    const auto file = std::make_shared<const SingleFile>(path);
    source_.family_ = &file->family();
    const bool given = !request_.config.empty();
    WantedParts wanted{.family_known = true};
    std::vector<std::string> inside;
    for (const PartSpec& part : family().parts) {
      if (part.name == "scheduler" || file->holds(part.name)) {
        inside.push_back(part.name);
      } else if (!replacements_.contains(part.name)) {
        wanted.parts.insert(part.name);
      }
    }
    if (given) {
      wanted.configs = inside;
      folder_ = locate_pipeline(named(request_.config, kConfigFlag), wanted);
      if (!is_folder(folder_)) {
        throw InputError(fmt::format("{}: {} is a file. Name a model in diffusers' format: a folder or a Hub id.",
                                     kConfigFlag, folder_.string()));
      }
    } else if (!wanted.parts.empty()) {
      fetch_home(*file, wanted);
    }
    for (const std::string& name : wanted.parts) {
      add_folder(name, folder_ / name);
    }
    for (const std::string& name : inside) {
      const fs::path config = folder_ / name / config_name(name);
      add_file(name, file, given && is_file(config) ? diffusion::read_json_object(config) : json::object());
    }
    if (family().settle != nullptr && !given) {
      const std::string stated =
          request_.prediction_type.empty() ? file->stated_prediction() : request_.prediction_type;
      change(family().denoiser(), [&](json& config) {
        if (const std::string doubt = family().settle(stated, config); !doubt.empty()) {
          source_.note(path.string() + " " + doubt);
        }
      });
    }
  }

  void fetch_home(const SingleFile& file, const WantedParts& wanted) {
    const std::string home = family().home(file.shapes(family().denoiser()));
    const std::string lacks = fmt::format("{} has no {}", file.path().string(), fmt::join(wanted.parts, ", "));
    try {
      folder_ = locate_pipeline(named(home, kConfigFlag), wanted);
      source_.note(fmt::format("{}: taken from {}.", lacks, home));
    } catch (const InputError& error) {
      if (describe_only_ && std::ranges::all_of(wanted.parts, [](const std::string& name) {
            return kind_of(name) == PartKind::Tokenizer;
          })) {
        folder_ = home;
        return;
      }
      throw InputError(
          fmt::format("{}. Give {} a model of its family in diffusers' format, a folder or a Hub id. The "
                      "default failed: {}",
                      lacks, kConfigFlag, error.what()));
    }
  }

  void find_replacement(const std::string& name, const ModelName& replacement) {
    const fs::path path = locate_part(replacement, name);
    if (is_folder(path)) {
      add_folder(name, path);
      return;
    }
    if (kind_of(name) != PartKind::Model) {
      throw InputError(
          fmt::format("{}: {} is a file. Name the folder that it lies in.", replacement.flag, path.string()));
    }
    // What shapes do not tell is as in the part that is replaced, or that the ControlNet drives.
    json config = json::object();
    if (name == "controlnet") {
      const json base = settings_of(parts_.at(family().denoiser()));
      for (const std::string& field : family().controlnet_inherits) {
        if (base.contains(field)) {
          config[field] = base[field];
        }
      }
    } else if (const auto old = parts_.find(name);
               old != parts_.end() && (old->second.file || is_file(old->second.path / "config.json"))) {
      config = settings_of(old->second);
    }
    add_file(name, std::make_shared<const SingleFile>(path), std::move(config));
  }

  void change(const std::string& name, const std::function<void(json&)>& edit) {
    Part& part = parts_.at(name);
    json config = settings_of(part);
    edit(config);
    part.config.text = config.dump(2) + "\n";
  }

  template <typename Body>
  void collecting(const Body& body) const {
    try {
      body();
    } catch (const InputError& error) {
      problems_.emplace_back(error.what());
    }
  }

  void read_tokenizer(Part& part) const {
    part.tokenizer_files = read_tokenizer_files(part.path);
    if (!has_vocabulary(files_in(part.path)) && !describe_only_) {
      throw InputError(
          fmt::format("{} holds no vocabulary: no tokenizer.json, spiece.model, or vocab.json with "
                      "merges.txt. Fetch the tokenizer that belongs to the model.",
                      part.path.string()));
    }
    for (const auto& [name, bytes] : part.tokenizer_files) {
      // transformers, like the project's reader, looks no further than tokenizer.json for the vocabulary.
      const bool passed_over = part.tokenizer_files.contains("tokenizer.json") &&
                               (name == "vocab.json" || name == "merges.txt" || name == "spiece.model");
      if (!passed_over && is_git_lfs_pointer(bytes)) {
        problems_.push_back((part.path / name).string() +
                            " is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder.");
      }
    }
  }

  /// Without its configs no model can be built and compared with its files, so then all is reported now.
  void check() {
    std::vector<std::string> absent;
    std::map<std::string, std::vector<std::string>> other_variants;
    bool variant_found = request_.variant.empty();
    for (auto& [name, part] : parts_) {
      if (kind_of(name) == PartKind::Tokenizer) {
        collecting([&, &tokenizer = part] { read_tokenizer(tokenizer); });
        if (!has_vocabulary(files_in(part.path))) {
          absent.push_back(name);
        }
        continue;
      }
      if (part.config.text.empty()) {
        collecting([&own = part] { own.config = {own.path / config_name(own.name), settings_of(own).dump(2) + "\n"}; });
      }
      if (kind_of(name) == PartKind::Model && !part.file) {
        const auto files = find_weights(files_in(part.path), name, part.variant);
        if (!files || !files->complete) {
          absent.push_back(name);
        } else if (!part.variant.empty() && part.variant != request_.variant) {
          other_variants[part.variant].push_back(name);
        }
        variant_found = variant_found || part.variant == request_.variant;
      }
    }
    if (!problems_.empty()) {
      check_headers();
      report(problems_);
    }
    if (!variant_found && parts_.at(family().denoiser()).file) {
      source_.note("--variant has no effect: the model is a single file.");
    } else if (!variant_found) {
      throw InputError(
          fmt::format("no part of {} has weights of the variant \"{}\". Correct --variant, or leave it out.",
                      folder_.string(), request_.variant));
    }
    for (const auto& [variant, names] : other_variants) {
      source_.note(
          fmt::format("using the {} weights of {}, which are the only ones there.", variant, fmt::join(names, ", ")));
    }
    if (describe_only_ && !absent.empty()) {
      source_.note(fmt::format("files are absent for {}, which this dry run takes from their configs.",
                               fmt::join(absent, ", ")));
    }
  }

  void check_headers() const {
    for (const auto& [name, part] : parts_) {
      if (kind_of(name) == PartKind::Model && is_folder(part.path) && !describe_only_) {
        collecting([&model = part] { (void)open_files(model.path, model.name, model.variant); });
      }
    }
  }

  const ModelRequest& request_;
  ModelSource& source_;
  std::map<std::string, Part>& parts_ = source_.parts_;
  std::vector<std::string>& problems_ = source_.findings_->problems;
  bool describe_only_;
  /// This is the folder of the pipeline, or of the one that completes a single file. It may be empty.
  fs::path folder_;
  std::map<std::string, ModelName> replacements_;
};

ModelSource::ModelSource(const ModelRequest& request) {
  const Finder finder(request, *this);
}

const Part& ModelSource::part(const std::string& name) const {
  TORCH_CHECK(has(name), "this pipeline has no part \"", name, "\"");
  return parts_.at(name);
}

std::unique_ptr<diffusion::Tokenizer> ModelSource::open_tokenizer(const std::string& name,
                                                                  const std::vector<std::string>& added) const {
  const Part& tokenizer = part(name);
  if (tokenizer.describe_only && !has_vocabulary(files_in(tokenizer.path))) {
    return diffusion::stand_in_tokenizer(added.size());
  }
  try {
    auto opened = family_->find(name)->class_name.starts_with("T5")
                      ? diffusion::open_t5_tokenizer(tokenizer.path)
                      : diffusion::open_clip_tokenizer(tokenizer.path, added);
    if (read_tokenizer_files(tokenizer.path) != tokenizer.tokenizer_files) {
      throw InputError(tokenizer.path.string() + " was changed while dt was reading it. Start again.");
    }
    return opened;
  } catch (const InputError& error) {
    findings_->problems.emplace_back(error.what());
    return diffusion::stand_in_tokenizer(added.size());
  }
}

void ModelSource::verify() const {
  if (!findings_->problems.empty()) {
    report(findings_->problems);
  }
}

} // namespace dt::examples
