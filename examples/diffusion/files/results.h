#pragma once

// Everything here streams tensor by tensor, keeps each tensor's type, and gives a file its name once it is complete.

#include <filesystem>
#include <string>
#include <vector>

#include "dt/weights.h"
#include "examples/diffusion/files/source.h"
#include "examples/diffusion/models/lora.h"

namespace dt::examples {

/// Holds a part with weights, trained or as opened, under its model's names. Component::saved makes one.
struct SavedPart {
  std::string name;
  diffusion::Model model;
  Weights weights;
};

/// Fills an empty folder for diffusers' from_pretrained: `parts`, which are all the pipeline's models, with the
/// source's configs, tokenizers and scheduler, and model_index.json last. A token table may have grown; then write the
/// tokenizer over the copied one.
void save_pipeline(const ModelSource& source, const std::vector<SavedPart>& parts, const std::filesystem::path& folder);

/// The size of what save_pipeline takes from the source beside the parts: the tokenizers and a safety checker.
[[nodiscard]] std::int64_t carried_bytes(const ModelSource& source);

/// Writes `parts` as one checkpoint with the original's keys, for from_single_file and ComfyUI. Of FLUX it takes the
/// transformer alone, and if there is a "controlnet", that alone.
void save_single_file(const ModelSource& source, const std::vector<SavedPart>& parts,
                      const std::filesystem::path& file);

struct LoraPart {
  /// It is "unet", "transformer", "text_encoder" or "text_encoder_2".
  std::string name;
  /// This is the adapted model. Only its parameters' names and shapes are read.
  diffusion::Model model;
  /// Layers that a file joins have one rank and alpha.
  std::vector<diffusion::LoraLayer> layers;
};

inline constexpr const char* kLoraFile = "pytorch_lora_weights.safetensors";
inline constexpr const char* kKohyaLoraFile = "pytorch_lora_weights_kohya.safetensors";

/// This is what a LoRA's header tells the programs that list LoRAs, beside its base and its rank.
struct LoraLabel {
  std::string title;
  /// A prompt calls the subject up with these words. It may be empty.
  std::string trigger;
  int resolution = 0;
};

/// Writes the keys of diffusers' scripts, for load_lora_weights. Alpha is folded into the weights, so that a reader
/// which ignores the header gets the same strength.
void save_lora(const ModelSource& source, const std::vector<LoraPart>& parts, const LoraLabel& label,
               const std::filesystem::path& file);

/// Writes kohya's keys and alphas, for ComfyUI.
void save_kohya_lora(const ModelSource& source, const std::vector<LoraPart>& parts, const LoraLabel& label,
                     const std::filesystem::path& file);

/// Holds the embedding of an added token: [vectors, width] for each CLIP encoder, in the pipeline's order.
struct TokenEmbedding {
  std::string token;
  std::vector<StoredTensor> rows;
};

/// Writes learned_embeds.safetensors into `folder`, for load_textual_inversion; for SDXL also
/// learned_embeds_2.safetensors. Further tokens have their place in the name: learned_embeds-1.safetensors.
void save_embeddings(const std::vector<TokenEmbedding>& tokens, const std::filesystem::path& folder);

} // namespace dt::examples
