#include "examples/diffusion/scripts.h"

#include <boost/program_options/value_semantic.hpp>

#include <array>

namespace dt::examples {
namespace {

namespace po = boost::program_options;

/// A row has a value for each Script. Null is no default.
template <typename Value>
struct Row {
  const char* flag;
  std::array<const char*, 7> values;

  [[nodiscard]] const char* text(Script script) const { return values.at(static_cast<std::size_t>(script)); }
  [[nodiscard]] Value value(Script script) const { return boost::lexical_cast<Value>(text(script)); }
};

constexpr const char* kNone = nullptr;

constexpr auto kFileNames =
    std::to_array({"train_controlnet_flux.py", "train_controlnet.py", "train_controlnet_sdxl.py", "train_dreambooth.py",
                   "train_dreambooth_lora.py", "train_dreambooth_lora_sdxl.py", "train_dreambooth_lora_flux.py"});

constexpr auto kIntegers = std::to_array<Row<std::int64_t>>({
    {"num_validation_images", {"2", "4", "4", "4", "4", "4", "4"}},
    {"rank", {kNone, kNone, kNone, kNone, "4", "4", "4"}},
    {"validation_epochs", {kNone, kNone, kNone, kNone, "50", "50", "50"}},
    {"validation_inference_steps", {"28", "20", "20", "25", "25", "25", "28"}},
});

constexpr auto kNumbers = std::to_array<Row<double>>({
    {"adam_weight_decay", {"0.01", "0.01", "0.01", "0.01", "0.01", "0.0001", "0.0001"}},
    {"adam_weight_decay_text_encoder", {kNone, kNone, kNone, kNone, kNone, "0.001", "0.001"}},
    {"learning_rate", {"5e-06", "5e-06", "5e-06", "5e-06", "0.0005", "0.0001", "0.0001"}},
    {"lora_alpha", {kNone, kNone, kNone, kNone, kNone, kNone, "4"}},
    {"text_encoder_lr", {kNone, kNone, kNone, kNone, kNone, "5e-06", "5e-06"}},
});

constexpr auto kTexts = std::to_array<Row<std::string>>({
    {"image_interpolation_mode", {"lanczos", "bilinear", "lanczos", "bilinear", "lanczos", "lanczos", "bilinear"}},
    {"output_dir",
     {"controlnet-model", "controlnet-model", "controlnet-model", "dreambooth-model", "lora-dreambooth-model",
      "lora-dreambooth-model", "flux-dreambooth-lora"}},
    {"resolution", {"512", "512", "512", "512", "512", "1024", "512"}},
    {"tracker_project_name",
     {"flux_train_controlnet", "train_controlnet", "sd_xl_train_controlnet", "dreambooth", "dreambooth-lora",
      "dreambooth-lora-sd-xl", "dreambooth-flux-dev-lora"}},
});

template <typename Visit>
void for_each_row(const Visit& visit) {
  const auto visit_all = [&](const auto& table) {
    for (const auto& row : table) {
      visit(row);
    }
  };
  visit_all(kIntegers);
  visit_all(kNumbers);
  visit_all(kTexts);
}

} // namespace

std::string file_name(Script script) {
  return kFileNames.at(static_cast<std::size_t>(script));
}

void take_defaults(Script script, Flags& flags) {
  for_each_row([&](const auto& row) {
    flags.set_default(row.flag, row.text(script) != nullptr ? boost::any(row.value(script)) : boost::any());
  });
}

void show_defaults(Script script, po::options_description& all) {
  for_each_row([&]<typename Value>(const Row<Value>& row) {
    if (row.text(script) != nullptr) {
      // Boost hands out what FlagGroup made as a constant only.
      const auto& declared = dynamic_cast<const po::typed_value<Value>&>(*all.find(row.flag, false).semantic());
      const_cast<po::typed_value<Value>&>(declared).default_value(row.value(script), row.text(script));
    }
  });
}

} // namespace dt::examples
