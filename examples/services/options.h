#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "examples/services/hub.h"

namespace boost::program_options {
class options_description; // NOLINT(readability-identifier-naming): Boost's name.
} // namespace boost::program_options

namespace dt::examples {

class Flags;

/// What the model card says of a run. All of it is shown as text.
struct ModelCard {
  /// Such as "DreamBooth LoRA" or "ControlNet".
  std::string kind;
  /// As the user named it. A Hub id is linked; of a local path only the last part is published.
  std::string base_model;
  std::string instance_prompt;
  std::vector<std::string> validation_prompts;
  /// Such as "lora" and "flux".
  std::vector<std::string> tags;
  bool base_is_on_hub = false;
};

struct ServiceOptions {
  bool tensorboard = false;
  bool wandb = false;
  /// Inside the output folder, unless it is absolute.
  std::filesystem::path logging_dir = "logs";
  std::string project;
  /// Flags and their values, which trackers show beside the run. It holds no token.
  std::vector<std::pair<std::string, std::string>> settings;

  bool push_to_hub = false;
  /// Empty is the output folder's name, under the user's account.
  std::string hub_model_id;
  bool hub_public = false;
  std::string hub_token;
  /// Left for the trainer to fill.
  ModelCard card;
};

/// --report_to, --logging_dir, --tracker_project_name, --push_to_hub, --hub_model_id, --hub_public and --hub_token.
void describe_service_flags(boost::program_options::options_description& all);

/// `project` stands for --tracker_project_name where that has no value.
[[nodiscard]] ServiceOptions read_service_options(Flags& flags, const std::string& project);

/// Reads --revision, --cache_dir and --hub_token.
[[nodiscard]] HubOptions read_hub_options(const Flags& flags);

} // namespace dt::examples
