#pragma once

#include <map>
#include <string>
#include <vector>

#include "examples/diffusion/pipeline.h"
#include "examples/train_dreambooth/options.h"

namespace dt::examples {

/// Holds the layers of --network_weights.
struct EarlierLora {
  /// These go on learning. The key is their model's name.
  std::map<std::string, std::vector<diffusion::LoraLayer>> trained;
  /// dt trains no LoRA on a convolution. So the denoiser's stay as they are: they act in training, and the result keeps
  /// them.
  std::vector<diffusion::LoraLayer> frozen;

  /// Changes with the frozen layers, which no checkpoint holds.
  [[nodiscard]] Digest frozen_digest() const;
};

/// Reads the file, if one is named, and sets the rank and alpha in `options` that the flags left to it. Throws
/// InputError if this run cannot start with exactly the file's change.
[[nodiscard]] EarlierLora read_earlier_lora(const RunContext& run, const Family& family, DreamBoothOptions& options);

} // namespace dt::examples
