#pragma once

#include <nlohmann/json_fwd.hpp>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "examples/diffusion/files/original_keys.h"
#include "examples/diffusion/scripts.h"

namespace dt::examples {

class Family;
class ModelSource;
class Shapes;
struct FamilyOptions;

/// Single files keep a part under a prefix, with keys of some scheme. One key shows that the part is there.
struct Location {
  std::string prefix;
  Scheme scheme = same_keys;
  std::string key;
};

struct PartSpec {
  /// This is the name of its folder in a pipeline.
  std::string name;
  /// This class of diffusers or transformers loads it.
  std::string class_name;
  /// Reading tries each of these, and an export uses the first.
  std::vector<Location> locations;
  /// Sets all in `config` that the shapes in a single file tell, and adds the family's values for the rest. The
  /// scheduler is given the denoiser's shapes.
  std::function<void(const Shapes& shapes, nlohmann::json& config)> describe;
  /// The keys of its layers start so in a LoRA of kohya's.
  std::string kohya_prefix;
  /// A CLIP tokenizer pads with this token. It is all that differs between the families' CLIP tokenizers.
  std::string pad_token = "<|endoftext|>";
};

/// Holds all that differs between model families. A new family is a file in this folder and a line in table.cpp.
struct FamilySpec {
  /// Cache entries are filed under the id, so it must never change.
  std::string id;
  std::string title;
  std::string hub_tag;

  /// The names of its diffusers pipelines start so.
  std::string pipeline;
  /// The denoiser comes first.
  std::vector<PartSpec> parts;
  PartSpec controlnet;
  /// A folder with no index that has one of these parts belongs to this family, unless an earlier one claims it.
  std::vector<std::string> telltale_parts;
  /// Tells it from later families that have the same pipeline, or the same denoiser in a single file.
  bool (*recognises)(nlohmann::json& denoiser_config) = nullptr;
  /// A single file that has one of these keys is a relative that dt cannot train. The value says what it is.
  std::map<std::string, std::string> refused_keys;

  /// Names the Hub repository that gives a single file the parts that it lacks.
  std::function<std::string(const Shapes& denoiser)> home;
  /// If set, it completes a denoiser's config that came from a single file alone, given what the model is said to
  /// predict. It returns a note on the file for the user, or nothing.
  std::string (*settle)(const std::string& prediction, nlohmann::json& denoiser_config) = nullptr;
  /// A ControlNet in a single file takes these fields, which shapes do not tell, from the denoiser's config.
  std::vector<std::string> controlnet_inherits;
  /// A dry run takes absent weights to have these types, as the published plain and 16-bit files do.
  at::ScalarType usual_dtype = at::kFloat;
  at::ScalarType narrow_dtype = at::kHalf;

  /// Each says whether the family's pipelines have that setting or part.
  bool has_prediction_type = false;
  bool has_force_zeros = false;
  bool has_safety_checker = false;

  /// Its single file holds the denoiser and nothing else.
  bool exports_denoiser_alone = false;
  /// If set, it adds what other programs expect of a single file.
  void (*complete_export)(Weights& file) = nullptr;
  /// Its diffusers script saves a LoRA under peft's keys, and in the run's type.
  bool saves_lora_as_trained = false;
  /// kohya's LoRAs name the denoiser's layers as the original does, and not as diffusers does.
  bool kohya_has_original_layers = false;

  /// Gives the names by which the headers of LoRA files know this base: modelspec's architecture, and kohya's version.
  std::function<std::pair<std::string, std::string>(bool predicts_velocity)> header_names;

  /// Flags that are not given have these scripts' defaults, unless the user has named a script.
  Script controlnet_script = Script::ControlNet;
  Script lora_script = Script::DreamBoothLora;
  /// diffusers' scripts adapt these layers of the denoiser.
  std::vector<std::string> lora_targets;
  /// Its diffusers pipeline takes so many steps by default, and so do class images.
  std::int64_t sampling_steps = 0;
  /// Refuses those flags of other families that would change the result, and notes the rest.
  std::function<void(Flags& flags)> answer_flags;

  /// Builds the models. Throws InputError for a missing file, or for parts that do not fit each other.
  std::function<std::unique_ptr<Family>(const ModelSource& source, const FamilyOptions& options)> open;

  [[nodiscard]] const std::string& denoiser() const { return parts.front().name; }
  /// Finds one of `parts`, or the ControlNet. Gives null if the family has no such part.
  [[nodiscard]] const PartSpec* find(const std::string& part) const;
};

/// Lists every family, each before those that it could be mistaken for.
[[nodiscard]] const std::vector<FamilySpec>& families();

/// Lists their titles for a message.
[[nodiscard]] std::string family_titles();

/// Gives the first family with a telltale part that a folder `has`, or null.
[[nodiscard]] const FamilySpec* family_by_parts(const std::function<bool(const std::string& part)>& has);

/// Gives the first candidate that recognises the config, or else the last.
[[nodiscard]] const FamilySpec& choose_family(const std::vector<const FamilySpec*>& candidates,
                                              nlohmann::json& denoiser_config);

} // namespace dt::examples
