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
  /// Of the adapter's input, wherever gradients are on. It draws from the device's default generator.
  double dropout = 0;
  /// Also trains the length of each row of the changed weight.
  bool use_dora = false;
  /// A linear layer is adapted if its path is one of these, or ends in a dot and one of these.
  std::vector<std::string> targets;
};

/// What one layer has learnt.
struct LoraLayer {
  /// In the base model, such as "mid_block.attentions.0.transformer_blocks.0.attn1.to_q". CLIP's start with
  /// "text_model.".
  std::string path;
  /// [rank, in]: peft's lora_A.
  StoredTensor down;
  /// [out, rank]: peft's lora_B.
  StoredTensor up;
  double alpha = 0;
  /// [out], with DoRA.
  std::optional<StoredTensor> magnitude;
};

/// Low-rank adapters on a model's linear layers. From its construction on, the model computes with them. Copies share
/// the adapters.
///
/// Their parameters are not the model's: give the model to Engine::manage, and module() to Engine::prepare with
/// initial_weights(). They may be of another type than the model's, whose outputs keep their type.
class Lora {
 public:
  /// The parameters hold no memory yet. Throws InputError for a bad option, and for a target that names no layer or
  /// one that is not linear.
  Lora(const Model& base, const LoraOptions& options);

  /// Its parameters are "<path>.lora_A.weight", "<path>.lora_B.weight" and "<path>.lora_magnitude_vector".
  [[nodiscard]] torch::nn::Module& module() const { return *module_; }

  /// peft's "gaussian" start, drawn from `seed` alone: down is normal with deviation 1 / rank, and up is zero. Only
  /// DoRA reads the `base` model's weights, and not yet.
  [[nodiscard]] Weights initial_weights(const Weights& base, std::uint64_t seed) const;

  /// Sorts module()'s weights, such as Engine::weights gives, by layer, in the model's order. Reads nothing.
  [[nodiscard]] std::vector<LoraLayer> layers(const Weights& weights) const;

 private:
  std::shared_ptr<torch::nn::Module> module_;
  LoraOptions options_;
  std::vector<std::string> paths_;
};

} // namespace dt::diffusion
