#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "examples/diffusion/models/flux.h"
#include "examples/diffusion/models/layers.h"

namespace dt::diffusion::flux {

[[nodiscard]] inline std::int64_t width(const FluxOptions& options) {
  return options.num_attention_heads * options.attention_head_dim;
}

/// Gives the angle by which each token turns each pair of a head's channels, text tokens first, as unit complex
/// numbers: [tokens, 1, head width / 2].
[[nodiscard]] at::Tensor rotary_table(const at::Tensor& image_ids, std::int64_t text_tokens,
                                      const std::vector<std::int64_t>& axes);

/// Applies a layer norm whose shift and scale come from the conditioning.
[[nodiscard]] at::Tensor modulate(const at::Tensor& x, const at::Tensor& shift, const at::Tensor& scale);

/// Holds what every block of a pass reads.
struct Context {
  /// Its shape is [batch, 1, width], after its SiLU.
  at::Tensor conditioning;
  at::Tensor rotary;
  bool recompute = false;
  /// If the layers' results are here, there is no `conditioning`.
  std::map<const LinearLayer*, at::Tensor> precomputed;

  [[nodiscard]] at::Tensor modulation(const Linear& layer) const {
    return precomputed.empty() ? layer->forward(conditioning) : precomputed.at(layer.get());
  }
};

/// Embeds the timestep, the guidance and the pooled text as one vector.
class Conditioning : public torch::nn::Module {
 public:
  explicit Conditioning(const FluxOptions& options);

  /// Gives Context::conditioning.
  [[nodiscard]] at::Tensor forward(const FluxInputs& inputs) const;

 private:
  std::shared_ptr<Embedder> timestep_;
  std::shared_ptr<Embedder> guidance_; // It is null without guidance_embeds.
  std::shared_ptr<Embedder> pooled_;
};

/// Holds the projections and head norms that give one stream's queries, keys and values.
struct Projections {
  Linear query;
  Linear key;
  Linear value;
  std::shared_ptr<RmsNorm> query_norm;
  std::shared_ptr<RmsNorm> key_norm;
  std::int64_t heads = 0;
};

/// Image and text tokens have weights of their own here, and meet in attention.
class DoubleBlock : public torch::nn::Module {
 public:
  struct Streams {
    at::Tensor image;
    at::Tensor text;
  };

  explicit DoubleBlock(const FluxOptions& options);

  [[nodiscard]] Streams forward(const Streams& streams, const Context& context) const;
  [[nodiscard]] std::vector<Linear> modulation_layers() const { return {image_modulation_, text_modulation_}; }

 private:
  /// Holds what follows attention in one stream.
  struct Tail {
    Linear attention_out;
    Linear expand;
    Linear contract;

    // The feed-forward branch has two halves.
    [[nodiscard]] at::Tensor widen(const at::Tensor& x, const at::Tensor& steering) const;
    [[nodiscard]] at::Tensor finish(const at::Tensor& x, const at::Tensor& wide, const at::Tensor& steering) const;
  };

  /// Maps image, text and the modulation of each to image and text; or, if it `stops_early`, to what each Tail::finish
  /// reads: image, text, and the wide form of each.
  [[nodiscard]] std::vector<at::Tensor> body(const std::vector<at::Tensor>& inputs, const at::Tensor& rotary,
                                             bool stops_early) const;

  Linear image_modulation_;
  Linear text_modulation_;
  Projections image_;
  Projections text_;
  Tail image_tail_;
  Tail text_tail_;
};

/// Text and image tokens are one sequence here, with attention and the feed-forward side by side.
class SingleBlock : public torch::nn::Module {
 public:
  explicit SingleBlock(const FluxOptions& options);

  [[nodiscard]] at::Tensor forward(const at::Tensor& tokens, const Context& context) const;
  [[nodiscard]] const Linear& modulation_layer() const { return modulation_; }

 private:
  // The block has two halves, which meet before `out_`.
  [[nodiscard]] at::Tensor widen(const at::Tensor& tokens, const at::Tensor& steering, const at::Tensor& rotary) const;
  [[nodiscard]] at::Tensor finish(const at::Tensor& tokens, const at::Tensor& wide, const at::Tensor& steering) const;

  Linear modulation_;
  Projections projections_;
  Linear expand_;
  Linear out_;
};

} // namespace dt::diffusion::flux
