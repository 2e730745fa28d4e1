// Opens and saves models, and drives the services, for the tests beside it: one JSON request a line, one reply a line.

#include <nlohmann/json.hpp>

#include <cstdlib>
#include <limits>

#include "base/safetensors.h"
#include "examples/diffusion/component.h"
#include "examples/diffusion/files/read_lora.h"
#include "examples/diffusion/models/clip.h"
#include "examples/diffusion/models/config_file.h"
#include "examples/diffusion/models/flux.h"
#include "examples/diffusion/models/t5.h"
#include "examples/diffusion/models/unet.h"
#include "examples/diffusion/models/vae.h"
#include "examples/diffusion/tokenizers/tokenizer.h"
#include "examples/services/services.h"
#include "tests/support/probe.h"

namespace {

using namespace dt::examples;
using namespace dt::diffusion;
using nlohmann::json;

std::string text(const json& request, const char* key) {
  return request.value(key, "");
}

HubOptions hub_options(const json& request) {
  return {text(request, "revision"), text(request, "token"), text(request, "cache_dir")};
}

template <typename Model>
void open(const ModelSource& source, const char* name, std::vector<SavedPart>& parts) {
  if (source.has(name)) {
    parts.push_back(Component<Model>(source, name).saved());
  }
}

std::vector<SavedPart> open_parts(const ModelSource& source) {
  std::vector<SavedPart> parts;
  open<Unet>(source, "unet", parts);
  open<FluxTransformer>(source, "transformer", parts);
  open<Vae>(source, "vae", parts);
  open<ClipEncoder>(source, "text_encoder", parts);
  if (source.has("transformer")) {
    open<T5Encoder>(source, "text_encoder_2", parts);
    open<FluxControlNet>(source, "controlnet", parts);
  } else {
    open<ClipEncoder>(source, "text_encoder_2", parts);
    open<UnetControlNet>(source, "controlnet", parts);
  }
  for (const char* name : {"tokenizer", "tokenizer_2"}) {
    if (source.has(name)) {
      (void)source.open_tokenizer(name);
    }
  }
  source.verify();
  return parts;
}

/// The file's keys are "<part>.<layer>.lora_A.weight", and so on.
std::vector<LoraPart> adapters(const std::vector<SavedPart>& parts, const dt::Weights& file, double alpha) {
  std::vector<LoraPart> adapted;
  for (const SavedPart& part : parts) {
    adapted.push_back({part.name, part.model, {}});
    for (const auto& parameter : part.model.parameter_shapes()) {
      const std::string path = parameter.name.substr(0, parameter.name.rfind('.'));
      const std::string key = part.name + "." + path + ".lora_";
      if (parameter.name.ends_with(".weight") && file.contains(key + "A.weight")) {
        adapted.back().layers.push_back({path, file.at(key + "A.weight"), file.at(key + "B.weight"), alpha});
        if (file.contains(key + "magnitude_vector")) {
          adapted.back().layers.back().magnitude = file.at(key + "magnitude_vector");
        }
      }
    }
  }
  return adapted;
}

json open_model(const json& request) {
  const ModelSource source({.model = text(request, "model"),
                            .config = text(request, "config"),
                            .vae = text(request, "vae"),
                            .controlnet = text(request, "controlnet"),
                            .tokenizer = text(request, "tokenizer"),
                            .clip_l = text(request, "clip_l"),
                            .clip_g = text(request, "clip_g"),
                            .t5xxl = text(request, "t5xxl"),
                            .ae = text(request, "ae"),
                            .variant = text(request, "variant"),
                            .prediction_type = text(request, "prediction_type"),
                            .hub = hub_options(request),
                            .describe_only = request.value("describe_only", false)});
  const std::vector<SavedPart> parts = open_parts(source);
  json result = {{"family", source.family().id},
                 {"notes", source.take_notes()},
                 {"prediction", source.prediction_line()},
                 {"scheduler", read_json_object(source.part("scheduler").config, "scheduler_config.json")}};
  for (const SavedPart& part : parts) {
    json& entry = result[part.name];
    entry = {{"digest", source.part(part.name).digest(part.weights)},
             {"config", read_json_object(source.part(part.name).config, "config.json")},
             {"computed", json::array()}};
    for (const std::string& name : part.weights.names()) {
      entry["dtype"] = c10::toString(part.weights.at(name).dtype);
      if (dt::file_range_of(part.weights.at(name)) == nullptr) {
        entry["computed"].push_back(name);
      }
    }
    if (part.name == "controlnet" && request.contains("to_controlnet")) {
      part.model.save(text(request, "to_controlnet"), part.weights);
    }
  }
  for (const char* name : {"tokenizer", "tokenizer_2"}) {
    if (source.has(name)) {
      result[name] = source.open_tokenizer(name)->encode("a red dog!", 12);
    }
  }
  if (request.contains("to_folder")) {
    save_pipeline(source, parts, text(request, "to_folder"));
  }
  if (request.contains("to_file")) {
    save_single_file(source, parts, text(request, "to_file"));
  }
  if (request.contains("adapters")) {
    const std::filesystem::path folder = text(request, "to_lora");
    const auto lora = adapters(parts, dt::Weights::open(text(request, "adapters")), request.at("alpha"));
    save_lora(source, lora, {}, folder / kLoraFile);
    save_kohya_lora(source, lora, {}, folder / kKohyaLoraFile);
  }
  if (request.contains("lora")) {
    std::vector<LoraPart> lora;
    for (const SavedPart& part : parts) {
      if (part.name != "vae") {
        lora.push_back({part.name, part.model, {}});
      }
    }
    read_lora(text(request, "lora"), source.family(), lora);
    save_lora(source, lora, {}, text(request, "to_lora"));
  }
  return result;
}

json embeddings(const json& request) {
  const dt::Weights rows = dt::Weights::open(text(request, "rows"));
  std::vector<TokenEmbedding> tokens;
  for (const std::string& token : request.at("tokens").get<std::vector<std::string>>()) {
    tokens.push_back({token, {rows.at(token + "/0"), rows.at(token + "/1")}});
  }
  save_embeddings(tokens, text(request, "folder"));
  return nullptr;
}

json dataset(const json& request) {
  const auto choose = [&](const HubFiles& all) {
    return request.contains("only") ? HubFiles{text(request, "only")} : all;
  };
  return hub_snapshot({HubKind::Dataset, text(request, "id"), "--dataset_name", choose}, hub_options(request)).string();
}

/// Logs the loss `scale / step`, or NaN where `scale` is 0. Gives the lines that were said.
json run(const json& request) {
  using Texts = std::vector<std::string>;
  const ServiceOptions options{
      .tensorboard = request.value("tensorboard", false),
      .wandb = request.value("wandb", false),
      .project = request.value("project", "project"),
      .settings = request.value("settings", std::vector<std::pair<std::string, std::string>>()),
      .push_to_hub = request.value("push_to_hub", false),
      .hub_model_id = text(request, "hub_model_id"),
      .hub_public = request.value("hub_public", false),
      .hub_token = text(request, "token"),
      .card = {
          "LoRA", text(request, "base_model"), text(request, "prompt"), request.value("prompts", Texts()), {"lora"}}};
  Texts said;
  const std::int64_t first = request.value("first", 1);
  const std::int64_t last = request.at("last");
  Services services(options, text(request, "folder"), first - 1,
                    [&](const std::string& line) { said.push_back(line); });
  const double scale = request.value("scale", 1.0);
  for (std::int64_t step = first; step <= last; ++step) {
    services.log(step,
                 {{"loss", scale == 0 ? std::numeric_limits<double>::quiet_NaN() : scale / static_cast<double>(step)}});
  }
  if (request.contains("images")) {
    services.log_images(last, text(request, "images"));
  }
  static_cast<void>(services.finish(request.value("result", Texts())));
  return said;
}

/// Sets the variables, and removes those whose value is empty.
json environment(const json& request) {
  for (const auto& [name, value] : request.at("variables").get<std::map<std::string, std::string>>()) {
    value.empty() ? unsetenv(name.c_str()) : setenv(name.c_str(), value.c_str(), 1);
  }
  return nullptr;
}

} // namespace

int main() {
  dt::testing::serve({{"open", open_model},
                      {"embeddings", embeddings},
                      {"dataset", dataset},
                      {"run", run},
                      {"environment", environment}});
}
