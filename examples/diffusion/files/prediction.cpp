#include "examples/diffusion/files/prediction.h"

#include <c10/util/accumulate.h>
#include <fmt/format.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <map>

#include "base/files.h"
#include "base/text.h"
#include "base/text_encoding.h"
#include "dt/errors.h"

namespace dt::examples {
namespace {

constexpr const char* kNoise = "epsilon";
constexpr const char* kVelocity = "v_prediction";

std::string prediction_named(std::string_view written) {
  static const std::map<std::string, std::string> spellings = {
      {"v", kVelocity},     {"v_pred", kVelocity},   {"v-pred", kVelocity}, {"v-prediction", kVelocity},
      {"vpred", kVelocity}, {"vscaling", kVelocity}, {"true", kVelocity},   {"eps", kNoise},
      {"e", kNoise},        {"epsscaling", kNoise},  {"false", kNoise},
  };
  const std::string word = lower_case(trimmed(written));
  return spellings.contains(word) ? spellings.at(word) : printable(word);
}

/// Gives the node at the end of the `keys`, or a null one.
YAML::Node node_at(const YAML::Node& top, std::initializer_list<const char*> keys) {
  YAML::Node node = top;
  for (const char* key : keys) {
    const YAML::Node child = node.IsMap() ? std::as_const(node)[key] : YAML::Node();
    node.reset(child.IsDefined() ? child : YAML::Node());
  }
  return node;
}

/// Reads a config of the original code. One that names no type means noise, but is often a copy of the family's
/// default, so that goes to the `hints`.
void read_original_config(const std::filesystem::path& file, std::vector<PredictionMark>& marks,
                          std::vector<PredictionMark>& hints) {
  constexpr std::int64_t kLargest = 1 << 20;
  try {
    const YAML::Node top = YAML::Load(decode_text(InputFile(file).head(kLargest), kUtf8));
    const YAML::Node model = node_at(top, {"model", "params"});
    for (const YAML::Node& stated : {node_at(model, {"parameterization"}), node_at(top, {"parameterization"}),
                                     node_at(model, {"denoiser_config", "params", "scaling_config", "target"})}) {
      if (stated.IsScalar()) {
        marks.push_back({prediction_named(stated.Scalar().substr(stated.Scalar().rfind('.') + 1)), file.string()});
        return;
      }
    }
    if (top.IsNull()) {
      marks.push_back({"nothing, since it is empty", file.string()});
    } else if (model.IsMap()) {
      hints.push_back({kNoise, file.string() + ", which has no parameterization"});
    }
  } catch (const std::runtime_error& error) { // yaml-cpp's errors are of this type too.
    marks.push_back({fmt::format("nothing readable ({})", printable(error.what())), file.string()});
  }
}

} // namespace

std::vector<PredictionMark> prediction_marks(const std::filesystem::path& path, const Weights& file) {
  std::vector<PredictionMark> marks;
  std::vector<PredictionMark> hints;
  for (const auto& [key, value] : file.metadata()) {
    const std::string source = fmt::format("{} in the header of {}", key, path.string());
    if (key == "modelspec.prediction_type" || key == "modelspec.predict_key" || key == "ss_v_parameterization") {
      marks.push_back({prediction_named(value), source});
    } else if (key == "modelspec.architecture" && value.starts_with("stable-diffusion-v2-")) {
      hints.push_back({value.ends_with("-v") ? kVelocity : kNoise, source});
    }
  }
  if (file.contains("v_pred")) {
    marks.push_back({kVelocity, "the tensor v_pred in " + path.string()});
  }
  for (const char* extension : {".yaml", ".yml", ".safetensors.yaml"}) {
    if (const auto config = std::filesystem::path(path).replace_extension(extension); is_file(config)) {
      read_original_config(config, marks, hints);
    }
  }
  // By this count of steps diffusers knows SD 2's base model. Its descendants keep the count, whatever they predict.
  constexpr std::int64_t kBaseSteps = 875'000;
  if (file.contains("global_step")) {
    const StoredTensor& steps = file.at("global_step");
    if (c10::multiply_integers(steps.shape) == 1 && steps.dtype == at::kLong &&
        steps.read().item<std::int64_t>() == kBaseSteps) {
      hints.push_back({kNoise, "the global_step of SD 2 base in " + path.string()});
    }
  }
  return marks.empty() ? hints : marks;
}

PredictionMark agreed_mark(const std::vector<PredictionMark>& marks) {
  const std::string& type = marks.front().type;
  const bool agree = std::ranges::all_of(marks, [&](const PredictionMark& mark) { return mark.type == type; });
  if (!agree || (type != kNoise && type != kVelocity)) {
    throw InputError(fmt::format(
        "{}: {}. Settle it with --prediction_type epsilon or v_prediction.",
        agree ? "the model predicts nothing that dt knows" : "the model's files disagree on what it predicts",
        list_marks(marks)));
  }
  return marks.front();
}

std::string list_marks(const std::vector<PredictionMark>& marks) {
  std::string list;
  for (const auto& [type, source] : marks) {
    list += fmt::format("{}{} says {}", list.empty() ? "" : "; ", source, type);
  }
  return list;
}

} // namespace dt::examples
