#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>

#include "examples/diffusion/models/model.h"

namespace dt::diffusion {

/// The names and defaults are those of transformers' config.json.
struct T5Options {
  std::int64_t vocab_size = 32128;
  std::int64_t d_model = 512;
  std::int64_t d_kv = 64;
  std::int64_t d_ff = 2048;
  std::int64_t num_layers = 6;
  std::int64_t num_heads = 8;
  std::int64_t relative_attention_num_buckets = 32;
  std::int64_t relative_attention_max_distance = 128;
  double layer_norm_epsilon = 1e-6;
  /// This is one of ClipOptions::hidden_act's names. FLUX's T5 has a gated "gelu_new".
  std::string dense_act_fn = "relu";
  bool is_gated_act = false;
};

/// This is transformers' T5EncoderModel, without dropout. The published T5-XXL overflows in fp16: run it in bf16 or
/// fp32.
class T5Encoder : public ModelWith<T5Options> {
 public:
  [[nodiscard]] static T5Options read_options(const ConfigSource& source);
  explicit T5Encoder(const T5Options& options);

  /// Maps `ids`, [batch, tokens] of type long, to [batch, tokens, d_model]. Padding is attended to, as FLUX
  /// expects.
  [[nodiscard]] at::Tensor forward(const at::Tensor& ids) const;
};

} // namespace dt::diffusion
