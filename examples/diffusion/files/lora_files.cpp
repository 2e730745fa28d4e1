#include <ATen/ops/block_diag.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <limits>

#include "base/text.h"
#include "examples/diffusion/files/original_keys.h"
#include "examples/diffusion/files/results.h"
#include "examples/diffusion/models/config_file.h"

namespace dt::examples {
namespace {

using diffusion::LoraLayer;

constexpr std::string_view kWeight = ".weight";

/// Makes the header, with the keys of Stability AI's modelspec and of kohya's scripts. `first` stands for all layers.
SaveOptions labelled(const ModelSource& source, const LoraLabel& label, const LoraLayer& first) {
  const FamilySpec& family = source.family();
  const bool velocity = diffusion::read_json_object(source.part("scheduler").config,
                                                    "scheduler_config.json")["prediction_type"] == "v_prediction";
  const auto [architecture, version] = family.header_names(velocity);
  SaveOptions options{.max_shard_size = std::numeric_limits<std::int64_t>::max()};
  options.metadata.insert(
      {{"modelspec.sai_model_spec", "1.0.0"},
       {"modelspec.architecture", architecture + "/lora"},
       {"modelspec.implementation", "diffusers"},
       {"modelspec.title", printable(label.title)},
       {"modelspec.resolution", fmt::format("{0}x{0}", label.resolution)},
       {"ss_base_model_version", version},
       {"ss_output_name", printable(label.title)},
       {"ss_network_module", family.kohya_has_original_layers ? "networks.lora_" + family.id : "networks.lora"},
       {"ss_network_dim", fmt::to_string(first.down.shape[0])},
       {"ss_network_alpha", fmt::to_string(first.alpha)}});
  if (family.has_prediction_type) {
    options.metadata["modelspec.prediction_type"] = velocity ? "v" : "epsilon";
    options.metadata["ss_v_parameterization"] = velocity ? "True" : "False";
  }
  if (!label.trigger.empty()) {
    options.metadata["modelspec.trigger_phrase"] = printable(label.trigger);
  }
  return options;
}

const LoraLayer& first_layer(const std::vector<LoraPart>& parts) {
  return std::ranges::find_if(parts, [](const LoraPart& part) { return !part.layers.empty(); })->layers.front();
}

bool is_text_encoder(const LoraPart& part) {
  return part.name.starts_with("text_encoder");
}

StoredTensor zeros(const std::vector<std::int64_t>& shape, at::ScalarType dtype) {
  return {shape, dtype, [=] { return at::zeros(shape, dtype); }, "memory"};
}

/// Side by side the layers' down matrices read one input, and along a diagonal each up matrix sees its own part of
/// that. So this is exact, at the sum of the ranks. A member without an adapter gets zeros, which keeps the blocks
/// equal, as readers that split them again expect.
LoraLayer fused(const Link& link, const std::map<std::string, const LoraLayer*>& by_weight, const LoraLayer& like) {
  const std::int64_t rank = like.down.shape[0];
  std::vector<StoredTensor> downs;
  std::vector<StoredTensor> ups;
  for (const auto& [name, shape] : link.members) {
    const auto found = by_weight.find(name);
    downs.push_back(found == by_weight.end() ? zeros({rank, shape[1]}, like.down.dtype) : found->second->down);
    ups.push_back(found == by_weight.end() ? zeros({shape[0], rank}, like.up.dtype) : found->second->up);
  }
  const auto read = [ups] {
    std::vector<at::Tensor> blocks;
    for (const StoredTensor& up : ups) {
      blocks.push_back(up.read());
    }
    return at::block_diag(blocks);
  };
  const std::int64_t count = std::ssize(ups);
  return {.down = stacked(downs),
          .up = {{link.shape()[0], rank * count}, like.up.dtype, read, like.up.origin},
          .alpha = like.alpha * static_cast<double>(count)};
}

/// Gives the same change with alpha equal to the rank.
LoraLayer with_unit_scale(LoraLayer layer) {
  const auto rank = static_cast<double>(layer.down.shape[0]);
  layer.up.read = [read = layer.up.read, scale = layer.alpha / rank] { return read().mul(scale); };
  layer.alpha = rank;
  return layer;
}

/// Moves a denoiser's adapters to the layers of the original, in which q, k and v are one.
std::vector<LoraLayer> on_original_layers(const LoraPart& part, Scheme scheme) {
  std::map<std::string, const LoraLayer*> by_weight;
  for (const LoraLayer& layer : part.layers) {
    by_weight[layer.path + std::string(kWeight)] = &layer;
  }
  std::vector<LoraLayer> layers;
  for (const Link& link : links_of(scheme, part.model.parameter_shapes())) {
    const auto adapted =
        std::ranges::find_if(link.members, [&](const auto& member) { return by_weight.contains(member.name); });
    if (adapted == link.members.end()) {
      continue;
    }
    const LoraLayer& first = *by_weight.at(adapted->name);
    LoraLayer layer = link.members.size() == 1 ? first : fused(link, by_weight, first);
    layer.path = link.key.substr(0, link.key.size() - kWeight.size());
    if (link.change == KeyChange::SwapHalves) {
      layer.up = halves_swapped(layer.up);
    }
    // diffusers reads no alpha for these two.
    layers.push_back(layer.path.starts_with("final_layer.") ? with_unit_scale(layer) : layer);
  }
  return layers;
}

void add_kohya(const std::string& prefix, const std::vector<LoraLayer>& layers, Weights& file) {
  for (const LoraLayer& layer : layers) {
    std::string key = prefix + layer.path;
    std::ranges::replace(key, '.', '_');
    file.set(key + ".lora_down.weight", layer.down);
    file.set(key + ".lora_up.weight", layer.up);
    file.set(key + ".alpha", StoredTensor::of(at::scalar_tensor(layer.alpha, at::kFloat)));
    if (layer.magnitude) {
      file.set(key + ".dora_scale", layer.magnitude->reshaped({layer.up.shape[0], 1}));
    }
  }
}

} // namespace

void save_lora(const ModelSource& source, const std::vector<LoraPart>& parts, const LoraLabel& label,
               const std::filesystem::path& file) {
  Weights weights;
  nlohmann::json settings = nlohmann::json::object();
  for (const LoraPart& part : parts) {
    const std::string infix = is_text_encoder(part) ? ".lora_linear_layer." : ".lora.";
    const bool peft_keys = source.family().saves_lora_as_trained;
    std::vector<std::string> targets;
    for (const LoraLayer& layer : part.layers) {
      const std::string key = part.name + "." + layer.path;
      weights.set(key + (peft_keys ? ".lora_A.weight" : infix + "down.weight"), layer.down);
      weights.set(key + (peft_keys ? ".lora_B.weight" : infix + "up.weight"), with_unit_scale(layer).up);
      if (layer.magnitude) {
        // peft adds the ending by itself, but transformers, which loads the encoders' adapters, does not.
        weights.set(key + ".lora_magnitude_vector" + (is_text_encoder(part) ? ".weight" : ""), *layer.magnitude);
      }
      // A target matches the end of a path, and transformers has CLIP's paths with and without this start.
      constexpr std::string_view kStart = "text_model.";
      targets.push_back(layer.path.substr(layer.path.starts_with(kStart) ? kStart.size() : 0));
      if (const std::int64_t rank = layer.down.shape[0]; rank != part.layers.front().down.shape[0]) {
        settings[part.name + ".rank_pattern"][targets.back()] = rank;
        settings[part.name + ".alpha_pattern"][targets.back()] = rank;
      }
    }
    if (!part.layers.empty()) {
      const LoraLayer& first = part.layers.front();
      settings[part.name + ".r"] = first.down.shape[0];
      settings[part.name + ".lora_alpha"] = first.down.shape[0];
      settings[part.name + ".use_dora"] = first.magnitude.has_value();
      settings[part.name + ".target_modules"] = targets;
    }
  }
  SaveOptions options = labelled(source, label, with_unit_scale(first_layer(parts)));
  options.metadata["lora_adapter_metadata"] = settings.dump();
  weights.save(file, options);
}

void save_kohya_lora(const ModelSource& source, const std::vector<LoraPart>& parts, const LoraLabel& label,
                     const std::filesystem::path& file) {
  const FamilySpec& family = source.family();
  Weights weights;
  for (const LoraPart& part : parts) {
    const PartSpec& spec = *family.find(part.name);
    if (is_text_encoder(part) || !family.kohya_has_original_layers) {
      add_kohya(spec.kohya_prefix, part.layers, weights);
    } else if (!part.layers.empty() && part.layers.front().magnitude) {
      // DoRA would rescale the rows of a fused layer that have no adapter. These keys name the layers one by one.
      add_kohya("lora_" + part.name + "_", part.layers, weights);
    } else {
      add_kohya(spec.kohya_prefix, on_original_layers(part, spec.locations.front().scheme), weights);
    }
  }
  weights.save(file, labelled(source, label, first_layer(parts)));
}

} // namespace dt::examples
