// Finds the parts of a ModelSource.

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstring>

#include "base/environment.h"
#include "base/files.h"
#include "dt/errors.h"
#include "dt/rehearsal.h"
#include "examples/diffusion/files/layout.h"
#include "examples/diffusion/files/locate.h"
#include "examples/diffusion/files/pipeline_folder.h"
#include "examples/diffusion/files/prediction.h"
#include "examples/diffusion/files/single_file.h"
#include "examples/diffusion/files/source.h"
#include "examples/diffusion/files/vocabulary.h"
#include "examples/diffusion/models/config_file.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* kConfigFlag = "--pretrained_config_name_or_path";

json settings_of(const Part& part) {
  return diffusion::read_json_object(part.config, config_name(part.name));
}

} // namespace

/// Finds every part of a request, and gives it to the source.
class ModelSource::Finder {
 public:
  Finder(const ModelRequest& request, ModelSource& source)
      : request_(request), source_(source), describe_only_(request.describe_only || dry_run() || rehearsing()) {
    const auto replace = [&](const char* name, const std::string& text, const char* flag) {
      if (!text.empty() && !replacements_.emplace(name, named(text, flag)).second) {
        throw InputError(
            fmt::format("{} and {} both name the {}. Leave one out.", replacements_[name].flag, flag, name));
      }
    };
    replace("vae", request.vae, "--pretrained_vae_model_name_or_path");
    replace("text_encoder", request.text_encoder, "--train_only_unet");
    replace("vae", request.ae, "--ae");
    replace("text_encoder", request.clip_l, "--clip_l");
    replace("text_encoder_2", request.clip_g, "--clip_g");
    replace("text_encoder_2", request.t5xxl, "--t5xxl");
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
    if (file_) {
      find_tokenizers();
    }
    check();
    settle_prediction();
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
    // A lone file takes what its shapes do not tell, such as a VAE's scale, from the config of the part that it
    // replaces.
    for (const auto& [name, replacement] : replacements_) {
      if (name == "vae" || name.starts_with("text_encoder")) {
        wanted.configs.push_back(name);
      }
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
    file_ = std::make_shared<const SingleFile>(path);
    source_.family_ = &file_->family();
    const bool given = !request_.config.empty();
    WantedParts wanted{.family_known = true};
    std::vector<std::string> inside;
    std::vector<std::string> lacking;
    for (const PartSpec& part : family().parts) {
      if (kind_of(part.name) == PartKind::Tokenizer) {
        if (request_.tokenizer.empty() || (given && part.name != "tokenizer")) {
          wanted.parts.insert(part.name);
        }
      } else if (part.name == "scheduler" || file_->holds(part.name)) {
        inside.push_back(part.name);
      } else if (!replacements_.contains(part.name)) {
        file_->refuse_unknown_layout(part);
        wanted.parts.insert(lacking.emplace_back(part.name));
      }
    }
    if (given) {
      wanted.configs = wanted_of_any_family().configs;
      wanted.configs.insert(wanted.configs.end(), inside.begin(), inside.end());
      folder_ = locate_pipeline(named(request_.config, kConfigFlag), wanted);
      if (!is_folder(folder_)) {
        throw InputError(fmt::format("{}: {} is a file. Name a model in diffusers' format: a folder or a Hub id.",
                                     kConfigFlag, folder_.string()));
      }
      for (const std::string& name : wanted.configs) {
        add_folder(name, folder_ / name);
      }
    } else if (!lacking.empty()) {
      folder_ = fetch_home(wanted, lacking,
                           fmt::format("Name their files with --clip_l, {} and --ae, or give {} a model of this family "
                                       "in diffusers' format.",
                                       has_t5() ? "--t5xxl" : "--clip_g", kConfigFlag));
    }
    for (const std::string& name : lacking) {
      add_folder(name, folder_ / name);
    }
    if (!lacking.empty()) {
      source_.note(fmt::format("{} has no {}: taken from {}.", path.string(), fmt::join(lacking, ", "),
                               given ? request_.config : home()));
    }
    for (const std::string& name : inside) {
      const fs::path config = folder_ / name / config_name(name);
      add_file(name, file_, given && is_file(config) ? diffusion::read_json_object(config) : json::object());
    }
    if (std::ranges::any_of(file_->tensors().names(), [](const auto& key) { return key.starts_with("model_ema."); })) {
      source_.note(path.string() + " also holds EMA weights, which are not read.");
    }
  }

  [[nodiscard]] std::string home() const { return family().home(file_->shapes(family().denoiser())); }

  [[nodiscard]] bool has_t5() const {
    return std::ranges::count(family().parts, "T5EncoderModel", &PartSpec::class_name) > 0;
  }

  [[nodiscard]] fs::path fetch_home(const WantedParts& wanted, const std::vector<std::string>& lacking,
                                    std::string remedy) const {
    ModelName name = named(home(), kConfigFlag);
    name.remedy = std::move(remedy);
    try {
      return locate_pipeline(name, wanted);
    } catch (const InputError& error) {
      throw InputError(fmt::format("{} has no {}. {}", file_->path().string(), fmt::join(lacking, ", "), error.what()));
    }
  }

  /// Looks in what the flags name, then in the Hub's cache, and only then on the Hub.
  void find_tokenizers() {
    for (const PartSpec& spec : family().parts) {
      if (kind_of(spec.name) != PartKind::Tokenizer) {
        continue;
      }
      const bool replaced = replacements_.contains(spec.name);
      std::optional<fs::path> folder = replaced || folder_.empty() ? std::nullopt : find_vocabulary(folder_, spec);
      if (!folder && !request_.tokenizer.empty()) {
        folder = find_vocabulary(tokenizer_root(), spec);
      }
      if (!folder && replaced) {
        throw InputError(fmt::format("--tokenizer_name: {} holds no vocabulary for CLIP. Put {} there.",
                                     request_.tokenizer, fmt::join(vocabulary_files(spec), " and ")));
      }
      // Each tokenizer has the suffix of its encoder.
      json encoder = settings_of(parts_.at("text_encoder" + spec.name.substr(std::strlen("tokenizer"))));
      const std::int64_t rows = encoder["vocab_size"].is_number() ? encoder["vocab_size"].get<std::int64_t>() : 0;
      folder = folder ? folder : find_cached_vocabulary(request_.hub, home(), spec, rows);
      add_folder(spec.name, folder ? *folder : fetch_vocabulary(spec));
      if (is_folder(parts_.at(spec.name).path)) {
        source_.note(fmt::format("the {} is taken from {}.", spec.name, parts_.at(spec.name).path.string()));
      }
    }
  }

  /// Gives the folder that --tokenizer_name names, which for a Hub id is the first tokenizer's.
  [[nodiscard]] fs::path tokenizer_root() const {
    const fs::path given = expand_home(request_.tokenizer);
    return is_folder(given) ? given : locate_part(replacements_.at("tokenizer"), "tokenizer");
  }

  [[nodiscard]] fs::path fetch_vocabulary(const PartSpec& spec) const {
    if (describe_only_ && !request_.config.empty()) {
      return folder_ / spec.name;
    }
    // The advice covers the tokenizers that are still to come, so that following it once is enough.
    std::vector<std::string> files;
    for (const PartSpec& any : family().parts) {
      if (any.name == spec.name || (any.class_name.starts_with("T5Tok") && spec.name == "tokenizer")) {
        for (const std::string& file : vocabulary_files(any)) {
          files.push_back(any.name + "/" + file);
        }
      }
    }
    const std::string remedy = fmt::format(
        "dt needs only the vocabulary. Fetch it with `hf download {} {}`, or give --tokenizer_name a folder with those "
        "files. {} gives every part that a file lacks.",
        home(), fmt::join(files, " "), kConfigFlag);
    try {
      return fetch_home({.parts = {spec.name}, .family_known = true}, {spec.name}, remedy) / spec.name;
    } catch (const InputError&) {
      if (!describe_only_) {
        throw;
      }
      return fs::path(home()) / spec.name;
    }
  }

  /// The flag decides, then a single file's marks, then a scheduler's config, and last the family.
  void settle_prediction() {
    if (!family().has_prediction_type) { // Such a family refuses the flag.
      source_.prediction_line_ = fmt::format("Prediction type: flow, as for every {} model.", family().title);
      return;
    }
    std::vector<PredictionMark> marks =
        file_ ? prediction_marks(file_->path(), file_->tensors()) : std::vector<PredictionMark>();
    std::optional<PredictionMark> stated;
    if (!request_.prediction_type.empty()) {
      stated = {request_.prediction_type, "--prediction_type"};
    } else if (!marks.empty()) {
      stated = agreed_mark(marks);
    }
    json scheduler = settings_of(parts_.at("scheduler"));
    const std::string usual =
        scheduler["prediction_type"].is_string() ? scheduler["prediction_type"].get<std::string>() : "epsilon";
    const fs::path config = folder_ / "scheduler" / config_name("scheduler");
    const bool configured = !file_ || (!request_.config.empty() && is_file(config));
    if (configured) {
      marks.push_back({usual, config.string()});
    }
    if (family().settle != nullptr && !configured) {
      change(family().denoiser(), [&](json& own) {
        if (const std::string doubt = family().settle(stated ? stated->type : "", own); !doubt.empty()) {
          source_.note(file_->path().string() + " " + doubt);
        }
      });
    }
    if (stated) {
      change("scheduler", [&](json& own) { own["prediction_type"] = stated->type; });
    }
    const PredictionMark guess{usual, fmt::format("the default of {}, since the file has no mark. If it predicts "
                                                  "otherwise, pass --prediction_type",
                                                  family().title)};
    const PredictionMark chosen = stated.value_or(configured ? marks.back() : guess);
    std::erase_if(marks, [&](const PredictionMark& mark) { return mark.type == chosen.type; });
    source_.prediction_line_ =
        fmt::format("Prediction type: {}{}, from {}.{}", chosen.type,
                    scheduler["rescale_betas_zero_snr"] == true ? " with zero terminal SNR" : "", chosen.source,
                    marks.empty() ? "" : " That overrides: " + list_marks(marks) + ".");
  }

  void find_replacement(const std::string& name, const ModelName& replacement) {
    const bool is_second = name == "text_encoder_2";
    if (family().find(name) == nullptr || (is_second && has_t5() != (replacement.flag == "--t5xxl"))) {
      throw InputError(fmt::format("{} is for another family: {} has no such text encoder. Leave it out.",
                                   replacement.flag, family().title));
    }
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
    try {
      add_file(name, std::make_shared<const SingleFile>(path), std::move(config));
    } catch (const InputError& error) {
      throw InputError(replacement.flag + ": " + error.what());
    }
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
    const bool is_own = !file_ || (!request_.config.empty() && part.path == folder_ / part.name);
    if (!is_own && problems_.empty() && !part.tokenizer_files.empty()) {
      part.tokenizer_files = borrow_tokenizer_files(part.path, *family().find(part.name));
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
      source_.verify();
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
  /// This is null if the model is a folder.
  std::shared_ptr<const SingleFile> file_;
  std::map<std::string, ModelName> replacements_;
};

ModelSource::ModelSource(const ModelRequest& request) {
  const Finder finder(request, *this);
}

} // namespace dt::examples
