#include "examples/train_dreambooth/earlier_lora.h"

#include <fmt/format.h>

#include "examples/diffusion/files/read_lora.h"

namespace dt::examples {
namespace {

/// Says why this run cannot take a layer of a text encoder or of the denoiser, or nothing.
std::string obstacle_to(const diffusion::LoraLayer& layer, const TextEncoder* encoder,
                        const DreamBoothOptions& options) {
  if (encoder != nullptr && !encoder->clip) {
    return "adapts T5, which dt does not train. Name a LoRA that leaves it alone.";
  }
  if (encoder != nullptr && !options.text.encoder) {
    return "adapts CLIP too. Add --train_text_encoder, and --stop_text_encoder_training 0 to keep that part as it is.";
  }
  if (layer.down.shape.size() > 2 && (options.lora->use_dora || layer.magnitude)) {
    return "adapts convolutions, which a DoRA of dt's cannot hold. Name a plain LoRA, and leave out --use_dora.";
  }
  return layer.magnitude && !options.lora->use_dora ? "is a DoRA. Add --use_dora." : "";
}

} // namespace

Digest EarlierLora::frozen_digest() const {
  std::string all;
  for (const diffusion::LoraLayer& layer : frozen) {
    const at::Tensor up = layer.up.read();
    all += layer.path + digest_of({static_cast<const char*>(up.const_data_ptr()), up.nbytes()});
  }
  return digest_of(all);
}

EarlierLora read_earlier_lora(const RunContext& run, const Family& family, DreamBoothOptions& options) {
  EarlierLora earlier;
  if (!options.start) {
    return earlier;
  }
  const std::string file = options.start->file.string();
  std::vector<LoraPart> parts = {{family.denoiser.name, family.denoiser.model}};
  for (const TextEncoder& encoder : family.text_encoders) {
    parts.push_back({encoder.part.name, encoder.part.model});
  }
  read_lora(file, run.source.family(), parts);

  const diffusion::LoraLayer* widest = nullptr;
  std::size_t count = 0;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    for (const diffusion::LoraLayer& layer : parts[i].layers) {
      if (const std::string obstacle = obstacle_to(layer, i == 0 ? nullptr : &family.text_encoders[i - 1], options);
          !obstacle.empty()) {
        Flags::refuse("network_weights", fmt::format("{} {}", file, obstacle));
      }
      if (layer.down.shape.size() > 2) {
        earlier.frozen.push_back(layer);
        continue;
      }
      earlier.trained[parts[i].name].push_back(layer);
      widest = widest == nullptr || layer.down.shape[0] > widest->down.shape[0] ? &layer : widest;
      ++count;
    }
  }
  diffusion::LoraOptions& lora = *options.lora;
  if (widest != nullptr && options.start->gives_rank) {
    lora.rank = widest->down.shape[0];
    lora.alpha = options.start->gives_alpha && widest->alpha > 0 ? widest->alpha : lora.alpha;
  } else if (widest != nullptr && widest->down.shape[0] > lora.rank) {
    Flags::refuse("network_weights", fmt::format("{} has rank {}, which --rank {} cannot hold. Leave --rank out.", file,
                                                 widest->down.shape[0], lora.rank));
  }
  run.console.say(fmt::format("The LoRA starts from the {} linear layers of {}.", count, file));
  if (!earlier.frozen.empty()) {
    run.console.say(
        fmt::format("note: its {} convolutions do not learn. They act in training, and the result has them.",
                    earlier.frozen.size()));
  }
  return earlier;
}

} // namespace dt::examples
