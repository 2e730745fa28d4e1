#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "dt/weights.h"
#include "examples/diffusion/models/model.h"

namespace dt::diffusion {

/// The names and defaults are those of transformers' config.json.
struct ClipOptions {
  std::int64_t vocab_size = 49408;
  std::int64_t hidden_size = 512;
  std::int64_t intermediate_size = 2048;
  std::int64_t num_hidden_layers = 12;
  std::int64_t num_attention_heads = 8;
  std::int64_t max_position_embeddings = 77;
  /// It is "quick_gelu", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu" or "silu".
  std::string hidden_act = "quick_gelu";
  double layer_norm_eps = 1e-5;
  /// This is the token whose state is pooled. Published files say 2, which stands for the largest id in the text.
  std::int64_t eos_token_id = 49407;
  /// This says whether the class is CLIPTextModelWithProjection, as SDXL's second encoder is.
  bool with_projection = false;
  std::int64_t projection_dim = 512;
};

struct ClipOutput {
  /// Its shape is [batch, tokens, hidden_size], after the final norm.
  at::Tensor last_hidden_state;
  /// This is the state of the end token, [batch, hidden_size].
  at::Tensor pooled;
  /// It is like last_hidden_state, but before the last layer and with no norm: transformers' hidden_states[-2].
  at::Tensor penultimate_hidden_state;
  /// These are transformers' text_embeds, [batch, projection_dim]. They are undefined without with_projection.
  at::Tensor projected;
};

/// This is transformers' CLIPTextModel or CLIPTextModelWithProjection.
class ClipEncoder : public ModelWith<ClipOptions> {
 public:
  [[nodiscard]] static ClipOptions read_options(const ConfigSource& source);
  explicit ClipEncoder(const ClipOptions& options);

  /// `ids` is [batch, tokens], of type long. `attention_mask`, if defined, has that shape, and 0 for padding. The
  /// last `skipped_layers` are left out, and the final norm follows the others.
  [[nodiscard]] ClipOutput forward(const at::Tensor& ids, const at::Tensor& attention_mask = {},
                                   std::int64_t skipped_layers = 0) const;
};

/// These are the embeddings of tokens that were added to an encoder's tokenizer. From their construction on, the
/// encoder reads them. They are a module of their own, so that they can be trained alone. Copies share it.
class AddedTokens {
 public:
  /// Makes `count` ids from `first_id`, the tokenizer's vocab_size() before they were added. Holds no memory yet.
  AddedTokens(const ClipEncoder& encoder, std::int64_t first_id, std::int64_t count);

  /// Its one parameter is "weight", [count, hidden_size].
  [[nodiscard]] torch::nn::Module& module() const { return *module_; }

  /// Each new row starts as the mean of the `encoder`'s rows with the given ids. Reads nothing yet.
  [[nodiscard]] Weights initial_weights(const Weights& encoder,
                                        const std::vector<std::vector<std::int64_t>>& initializers) const;

  /// Gives the `encoder`'s weights, with those of module() put into its table. Reads nothing yet.
  [[nodiscard]] Weights merge(const Weights& encoder, const Weights& added) const;

 private:
  std::shared_ptr<torch::nn::Module> module_;
  std::int64_t first_id_;
};

} // namespace dt::diffusion
