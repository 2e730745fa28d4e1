#include "examples/services/options.h"

#include <algorithm>
#include <array>

namespace dt::examples {
namespace {

/// accelerate has these too.
constexpr std::array kOtherTrackers = {"aim", "clearml", "comet_ml", "dvclive", "mlflow", "swanlab", "trackio"};

} // namespace

void describe_service_flags(boost::program_options::options_description& all) {
  FlagGroup("Trackers and the Hub")
      .text("report_to", "TRACKER", "tensorboard", "tensorboard, wandb, all or none")
      .text("logging_dir", "FOLDER", "logs", "for the trackers' files, inside --output_dir unless it is absolute")
      .text("tracker_project_name", "NAME", nullptr, "the project that trackers show the run under")
      .toggle("push_to_hub", "upload the result to the Hugging Face Hub, with a model card")
      .text("hub_model_id", "ID", nullptr, "where to; by default the name of --output_dir, in your account")
      .toggle("hub_public", "let everyone see that repository; it is private otherwise")
      .text("hub_token", "TOKEN", nullptr, "in place of HF_TOKEN or the token that `hf auth login` stored")
      .add_to(all);
}

ServiceOptions read_service_options(Flags& flags) {
  ServiceOptions options;
  std::string tracker = flags.text("report_to");
  if (std::ranges::find(kOtherTrackers, tracker) != kOtherTrackers.end()) {
    flags.note("--report_to " + tracker + " is not supported. The run is logged for TensorBoard instead.");
    tracker = "tensorboard";
  }
  options.tensorboard = tracker == "tensorboard" || tracker == "all";
  options.wandb = tracker == "wandb" || tracker == "all";
  if (!options.tensorboard && !options.wandb) {
    if (tracker != "none") {
      Flags::refuse("report_to", "cannot be \"" + tracker + "\". Choose one of tensorboard, wandb, all, none.");
    }
    flags.unneeded({"logging_dir", "tracker_project_name"}, "--report_to is none");
  }
  options.logging_dir = flags.path("logging_dir");
  options.project = flags.text("tracker_project_name").empty() ? "dt" : flags.text("tracker_project_name");

  options.push_to_hub = flags.given("push_to_hub");
  options.hub_model_id = flags.text("hub_model_id");
  options.hub_public = flags.given("hub_public");
  options.hub_token = flags.text("hub_token");
  if (!options.push_to_hub) {
    flags.unneeded({"hub_model_id", "hub_public"}, "nothing is uploaded without --push_to_hub");
  } else if (!options.hub_model_id.empty() && !is_hub_id(options.hub_model_id)) {
    Flags::refuse("hub_model_id", "cannot be \"" + options.hub_model_id +
                                      "\". Write name or owner/name, in letters, digits, '_', '-' and '.'.");
  }
  return options;
}

HubOptions read_hub_options(const Flags& flags) {
  return {.revision = flags.text("revision"), .token = flags.text("hub_token"), .cache_dir = flags.path("cache_dir")};
}

} // namespace dt::examples
