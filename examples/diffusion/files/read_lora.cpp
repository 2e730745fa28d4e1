#include "examples/diffusion/files/read_lora.h"

#include <c10/util/accumulate.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "base/files.h"
#include "base/json.h"
#include "dt/errors.h"
#include "examples/diffusion/files/layout.h"
#include "examples/diffusion/models/config_file.h"

namespace dt::examples {
namespace {

/// Holds the tensors that a file has for one layer.
struct StoredAdapter {
  /// This is their keys' common start.
  std::string name;
  at::Tensor down;
  at::Tensor up;
  at::Tensor alpha;
  at::Tensor magnitude;
};

struct Ending {
  std::string_view text;
  at::Tensor StoredAdapter::* tensor;
};

constexpr auto kEndings = std::to_array<Ending>({{".lora_A.weight", &StoredAdapter::down},
                                                 {".lora_B.weight", &StoredAdapter::up},
                                                 {".lora_A.default.weight", &StoredAdapter::down},
                                                 {".lora_B.default.weight", &StoredAdapter::up},
                                                 {".lora_down.weight", &StoredAdapter::down},
                                                 {".lora_up.weight", &StoredAdapter::up},
                                                 {".lora.down.weight", &StoredAdapter::down},
                                                 {".lora.up.weight", &StoredAdapter::up},
                                                 {".lora_linear_layer.down.weight", &StoredAdapter::down},
                                                 {".lora_linear_layer.up.weight", &StoredAdapter::up},
                                                 {".alpha", &StoredAdapter::alpha},
                                                 {".dora_scale", &StoredAdapter::magnitude},
                                                 {".lora_magnitude_vector", &StoredAdapter::magnitude},
                                                 {".lora_magnitude_vector.weight", &StoredAdapter::magnitude}});

/// kohya's keys have underscores for dots, so all names are compared in that form.
std::string undotted(std::string name) {
  std::ranges::replace(name, '.', '_');
  return name;
}

// peft's save_pretrained writes these two, and keeps alpha in the second alone.
constexpr const char* kPeftFile = "adapter_model.safetensors";
constexpr const char* kPeftConfig = "adapter_config.json";

std::filesystem::path lora_file_at(const std::filesystem::path& path) {
  if (!is_folder(path)) {
    return path;
  }
  return path / (!is_file(path / kLoraFile) && is_file(path / kPeftFile) ? kPeftFile : kLoraFile);
}

class LoraReader {
 public:
  explicit LoraReader(const std::filesystem::path& path) : path_(lora_file_at(path)) {
    refuse_pickle(path_);
    if (!is_file(path_)) {
      refuse("is missing. Name a LoRA's .safetensors file");
    }
    const Weights file = Weights::open(path_);
    for (const std::string& key : file.names()) {
      const auto* ending = std::ranges::find_if(kEndings, [&](const Ending& any) { return key.ends_with(any.text); });
      if (ending == kEndings.end()) {
        refuse(fmt::format(R"(holds "{}", which is no part of a LoRA or a DoRA. Name a file of those kinds)", key));
      }
      const std::string name = key.substr(0, key.size() - ending->text.size());
      StoredAdapter& adapter = unread_[undotted(name)];
      adapter.name = name;
      adapter.*ending->tensor = file.at(key).read().to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
    }
    if (unread_.empty()) {
      refuse("holds no tensor. Name a LoRA");
    }
    if (const auto header = file.metadata().find("lora_adapter_metadata"); header != file.metadata().end()) {
      header_ = header->second;
    } else if (const auto config = path_.parent_path() / kPeftConfig; path_.filename() == kPeftFile) {
      if (!is_file(config)) {
        refuse(fmt::format("is peft's, whose alpha is in {}. Put that file beside it", kPeftConfig));
      }
      header_ = diffusion::read_json_object(config).dump();
    }
  }

  void take_layers(const PartSpec& spec, bool is_denoiser, LoraPart& part) {
    std::vector<std::string> prefixes = {part.name + "_", spec.kohya_prefix, "lora_" + part.name + "_"};
    if (is_denoiser) {
      prefixes.insert(prefixes.end(), {"", "diffusion_model_", "base_model_model_"});
    } else if (part.name == "text_encoder") {
      prefixes.insert(prefixes.end(), {"lora_te_", "lora_te1_"});
    }
    const nlohmann::json settings = peft_settings(part.name);
    for (const Scheme scheme : {same_keys, spec.locations.front().scheme}) {
      for (const Link& link : links_of(scheme, part.model.parameter_shapes())) {
        const std::string layer = link.key.substr(0, link.key.rfind('.'));
        const std::string short_layer = layer.substr(layer.starts_with("text_model.") ? layer.find('.') + 1 : 0);
        for (const std::string& prefix : link.key.ends_with(".weight") ? prefixes : std::vector<std::string>()) {
          for (const std::string& name : {layer, short_layer}) {
            if (auto found = unread_.extract(undotted(prefix + name))) {
              split(found.mapped(), link, settings, part.layers);
            }
          }
        }
      }
    }
  }

  void require_all_taken(const FamilySpec& family) const {
    if (!unread_.empty()) {
      refuse(fmt::format(R"(adapts {} layers that this model lacks, such as "{}". Name a LoRA for {})", unread_.size(),
                         unread_.begin()->second.name, family.title));
    }
  }

 private:
  [[noreturn]] void refuse(const std::string& fault) const {
    throw InputError(fmt::format("--network_weights: {} {}.", path_.string(), fault));
  }

  /// Gives peft's settings for a part, as diffusers leaves them in the header.
  [[nodiscard]] nlohmann::json peft_settings(const std::string& part) const {
    nlohmann::json settings = nlohmann::json::object();
    const nlohmann::json all = parse_json(header_);
    for (const auto& [key, value] : all.get_ref<const nlohmann::json::object_t&>()) {
      if (!value.is_null() && (key.starts_with(part + ".") || key.find('.') == std::string::npos)) {
        settings[key.substr(key.find('.') + 1)] = value;
      }
    }
    return settings;
  }

  /// Gives what the product of up and down is multiplied by.
  static double scale_of(const StoredAdapter& adapter, const nlohmann::json& settings) {
    const auto rank = static_cast<double>(adapter.down.size(0));
    if (adapter.alpha.defined()) {
      return adapter.alpha.item<double>() / rank;
    }
    double alpha = settings.value("lora_alpha", rank);
    for (const auto& [ending, value] : settings.value("alpha_pattern", std::map<std::string, double>())) {
      alpha = adapter.name.ends_with("." + ending) ? value : alpha;
    }
    return alpha / (settings.value("use_rslora", false) ? std::sqrt(rank) : rank);
  }

  void check_shapes(const StoredAdapter& adapter, const std::vector<std::int64_t>& weight) const {
    const auto& [name, down, up, alpha, magnitude] = adapter;
    // For a square weight, only the shape tells the lengths of its columns from those of its rows.
    if (magnitude.defined() && magnitude.dim() == 2 && magnitude.size(0) == 1 && magnitude.size(1) > 1) {
      refuse(fmt::format(R"(is a DoRA that scales the inputs of "{}", and dt's scales a layer's outputs. Name one )"
                         "that was trained on the output axis, or merge this one into the model",
                         name));
    }
    if (!down.defined() || !up.defined() || down.dim() < 2 || up.dim() < 2 || weight.size() < 2 || down.numel() == 0 ||
        up.size(0) != weight[0] || up.numel() != weight[0] * down.size(0) ||
        down.numel() * weight[0] != down.size(0) * c10::multiply_integers(weight) ||
        (alpha.defined() && alpha.numel() != 1) || (magnitude.defined() && magnitude.numel() != weight[0])) {
      refuse(fmt::format(R"(has tensors for "{}" that do not fit its weight of shape {}. Name a LoRA for this model)",
                         name, weight));
    }
  }

  /// The original's layer may be several of the model's. Each of those keeps the ranks that reach its rows, which
  /// undoes the joining that save_kohya_lora does.
  void split(const StoredAdapter& adapter, const Link& link, const nlohmann::json& settings,
             std::vector<diffusion::LoraLayer>& layers) const {
    check_shapes(adapter, link.shape());
    const double scale = scale_of(adapter, settings);
    Weights ups;
    split_original(link, StoredTensor::of(adapter.up.flatten(1)), ups);
    Weights magnitudes;
    if (adapter.magnitude.defined()) {
      split_original(link, StoredTensor::of(adapter.magnitude.flatten()), magnitudes);
    }
    for (const auto& [name, shape] : link.members) {
      at::Tensor up = ups.at(name).read();
      at::Tensor down = adapter.down;
      if (link.members.size() > 1 && !adapter.magnitude.defined() && adapter.up.any().item<bool>()) {
        const at::Tensor used = up.ne(0).any(0).nonzero().flatten();
        up = up.index_select(1, used);
        down = down.index_select(0, used);
      }
      const std::int64_t rank = down.size(0);
      if (rank == 0) {
        continue;
      }
      std::vector<std::int64_t> down_shape = shape;
      down_shape[0] = rank;
      std::vector<std::int64_t> up_shape = {shape[0], rank};
      up_shape.resize(shape.size(), 1);
      layers.push_back({.path = name.substr(0, name.rfind('.')),
                        .down = StoredTensor::of(down.reshape(down_shape)),
                        .up = StoredTensor::of(up.reshape(up_shape)),
                        .alpha = scale * static_cast<double>(rank)});
      if (magnitudes.contains(name)) {
        layers.back().magnitude = magnitudes.at(name);
      }
    }
  }

  std::filesystem::path path_;
  std::map<std::string, StoredAdapter> unread_;
  std::string header_ = "{}";
};

} // namespace

void read_lora(const std::filesystem::path& path, const FamilySpec& family, std::vector<LoraPart>& parts) {
  LoraReader reader(path);
  try {
    for (LoraPart& part : parts) {
      reader.take_layers(*family.find(part.name), part.name == family.denoiser(), part);
    }
  } catch (const nlohmann::json::exception& error) {
    throw InputError(fmt::format(
        "--network_weights: the settings of {}, in its header or beside it, are damaged ({}). Fetch it again.",
        path.string(), error.what()));
  }
  reader.require_all_taken(family);
}

} // namespace dt::examples
