#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dt/weights.h"
#include "examples/diffusion/models/model.h"

namespace dt::diffusion {

/// The meanings are those of peft's LoraConfig.
struct LoraOptions {
  std::int64_t rank = 4;
  /// A layer's weight changes by alpha / rank x up x down.
  double alpha = 4;
  /// Dropout acts on the adapter's input, wherever gradients are on. It draws from the device's default generator.
  double dropout = 0;
  /// DoRA also trains the length of each row of the changed weight.
  bool use_dora = false;
  /// A linear layer is adapted if its path is one of these, or ends in a dot and one of these.
  std::vector<std::string> targets;
};

/// Holds what one layer has learnt.
struct LoraLayer {
  /// This is the layer's path in the base model, such as "mid_block.attentions.0.transformer_blocks.0.attn1.to_q".
  /// CLIP's start with "text_model.".
  std::string path;
  /// This is peft's lora_A, [rank, in].
  StoredTensor down;
  /// This is peft's lora_B, [out, rank].
  StoredTensor up;
  double alpha = 0;
  /// Only DoRA has it. Its shape is [out].
  std::optional<StoredTensor> magnitude;
};

/// Gives a layer's `weight` plus the LoRA's change, in fp32. It reads nothing yet.
[[nodiscard]] StoredTensor merged(const StoredTensor& weight, const LoraLayer& layer);

/// These are low-rank adapters on a model's linear layers. From its construction on, the model computes with them.
/// Copies share the adapters.
///
/// Their parameters are not the model's: give the model to Engine::manage, and module() to Engine::prepare with
/// initial_weights(). They may be of another type than the model's, whose outputs keep their type.
class Lora {
 public:
  /// The parameters hold no memory yet. Throws InputError for a target that names no layer, or one that is not linear.
  Lora(const Model& base, const LoraOptions& options);

  /// Its parameters are "<path>.lora_A.weight", "<path>.lora_B.weight" and "<path>.lora_magnitude_vector".
  [[nodiscard]] torch::nn::Module& module() const { return *module_; }

  /// peft's "gaussian" start, drawn from `seed` alone: down is normal with deviation 1 / rank, and up is zero. Only
  /// DoRA reads the `base` model's weights, and not yet.
  ///
  /// The layers in `earlier` start with the change that they make there. Their ranks may be lower, and their alphas
  /// any.
  [[nodiscard]] Weights initial_weights(const Weights& base, std::uint64_t seed,
                                        const std::vector<LoraLayer>& earlier = {}) const;

  /// Sorts module()'s weights, such as Engine::weights gives, by layer, in the model's order. Reads nothing.
  [[nodiscard]] std::vector<LoraLayer> layers(const Weights& weights) const;

 private:
  std::shared_ptr<torch::nn::Module> module_;
  LoraOptions options_;
  std::vector<std::string> paths_;
};

} // namespace dt::diffusion
