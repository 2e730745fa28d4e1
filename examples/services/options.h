#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "examples/services/hub.h"
#include "examples/support/flags.h"

namespace dt::examples {

/// Holds what the model card says of a run. All of it is shown as text.
struct ModelCard {
  /// It is "DreamBooth LoRA" or "ControlNet", for example.
  std::string kind;
  /// It is as the user named it. A Hub id is linked; of a local path only the last part is published.
  std::string base_model;
  std::string instance_prompt;
  std::vector<std::string> validation_prompts;
  /// These are words such as "lora" and "flux".
  std::vector<std::string> tags;
  std::string controlnet_class;
  bool base_is_on_hub = false;
};

struct ServiceOptions {
  bool tensorboard = false;
  bool wandb = false;
  /// It is inside the output folder, unless it is absolute.
  std::filesystem::path logging_dir = "logs";
  std::string project;
  /// Flags and their values, which trackers show beside the run. It holds no token.
  std::vector<std::pair<std::string, std::string>> settings;

  bool push_to_hub = false;
  /// Empty is the output folder's name, under the user's account.
  std::string hub_model_id;
  bool hub_public = false;
  std::string hub_token;
  /// It is left for the trainer to fill.
  ModelCard card;
};

/// Declares the flags of the trackers and of the upload.
void describe_service_flags(boost::program_options::options_description& all);

[[nodiscard]] ServiceOptions read_service_options(Flags& flags);

/// Reads --revision, --cache_dir and --hub_token.
[[nodiscard]] HubOptions read_hub_options(const Flags& flags);

} // namespace dt::examples
