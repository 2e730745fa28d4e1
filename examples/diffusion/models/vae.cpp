#include "examples/diffusion/models/vae.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "examples/diffusion/models/config_file.h"
#include "examples/diffusion/models/format.h"
#include "examples/diffusion/models/layers.h"

namespace dt::diffusion {
namespace {

void check_options(const VaeOptions& options, const OptionChecks& checks) {
  constexpr std::size_t kMaxLevels = 16;
  checks.size("in_channels", options.in_channels);
  checks.size("out_channels", options.out_channels);
  checks.size("latent_channels", options.latent_channels);
  checks.size("norm_num_groups", options.norm_num_groups);
  checks.depth("layers_per_block", options.layers_per_block);
  checks.require(!options.block_out_channels.empty() && options.block_out_channels.size() <= kMaxLevels,
                 "block_out_channels", c10::str("must have from 1 to ", kMaxLevels, " entries"));
  for (const std::int64_t channels : options.block_out_channels) {
    checks.size("block_out_channels", channels);
    checks.require(
        channels % options.norm_num_groups == 0, "block_out_channels",
        c10::str("holds ", channels, ", which \"norm_num_groups\", ", options.norm_num_groups, ", must divide"));
  }
  checks.require(std::isnormal(options.scaling_factor), "scaling_factor", "must be finite and not 0");
  if (!options.latents_mean.empty() || !options.latents_std.empty()) {
    checks.require(std::ssize(options.latents_mean) == options.latent_channels &&
                       std::ssize(options.latents_std) == options.latent_channels,
                   "latents_mean", R"(and "latents_std" must each have "latent_channels" entries)");
    checks.require(std::ranges::min(options.latents_std) > 0, "latents_std", "must be positive");
  }
}

/// Early versions of diffusers named the attention's layers differently.
std::string older_name(const std::string& name) {
  for (const auto& [now, then] : std::initializer_list<std::pair<std::string_view, std::string_view>>{
           {".to_q.", ".query."}, {".to_k.", ".key."}, {".to_v.", ".value."}, {".to_out.0.", ".proj_attn."}}) {
    if (const std::size_t start = name.find(now); start != std::string::npos) {
      return std::string(name).replace(start, now.size(), then);
    }
  }
  return name;
}

GroupNorm add_norm(torch::nn::Module& parent, const std::string& path, std::int64_t channels, std::int64_t groups) {
  return add_group_norm(parent, path, channels, groups, 1e-6);
}

/// This is one step of the encoder or the decoder.
struct Stage : torch::nn::Module {
  [[nodiscard]] virtual at::Tensor forward(const at::Tensor& x) const = 0;
};

struct Resnet : Stage {
  Resnet(std::int64_t in, std::int64_t out, std::int64_t groups)
      : norm1(add_norm(*this, "norm1", in, groups)),
        conv1(add_conv(*this, "conv1", in, out)),
        norm2(add_norm(*this, "norm2", out, groups)),
        conv2(add_conv(*this, "conv2", out, out)),
        shortcut(in == out ? nullptr : add_conv(*this, "conv_shortcut", in, out, 1)) {}

  [[nodiscard]] at::Tensor forward(const at::Tensor& x) const override {
    // One statement a step frees each tensor early: at full resolution they take a gigabyte each.
    at::Tensor branch = at::silu(norm1->forward(x));
    branch = conv1->forward(branch);
    branch = norm2->forward(branch);
    branch = at::silu(branch);
    branch = conv2->forward(branch);
    return (shortcut ? shortcut->forward(x) : x) + branch;
  }

  GroupNorm norm1;
  Conv conv1;
  GroupNorm norm2;
  Conv conv2;
  Conv shortcut; // It is null if the channels do not change.
};

/// This is one head over all positions.
struct Attention : Stage {
  Attention(std::int64_t channels, std::int64_t groups)
      : norm(add_norm(*this, "group_norm", channels, groups)),
        query(add_linear(*this, "to_q", channels, channels)),
        key(add_linear(*this, "to_k", channels, channels)),
        value(add_linear(*this, "to_v", channels, channels)),
        out(add_linear(*this, "to_out.0", channels, channels)) {}

  [[nodiscard]] at::Tensor forward(const at::Tensor& x) const override {
    const at::Tensor tokens = norm->forward(x).flatten(2).transpose(1, 2).contiguous();
    const at::Tensor q = split_heads(query->forward(tokens), 1);
    const at::Tensor k = split_heads(key->forward(tokens), 1);
    const at::Tensor v = split_heads(value->forward(tokens), 1);
    return x + out->forward(attend(q, k, v)).transpose(1, 2).reshape_as(x);
  }

  GroupNorm norm;
  Linear query;
  Linear key;
  Linear value;
  Linear out;
};

struct Downsample : Stage {
  explicit Downsample(std::int64_t channels)
      : conv(add<torch::nn::Conv2dImpl>(*this, "conv", torch::nn::Conv2dOptions(channels, channels, 3).stride(2))) {}

  /// Pads the right and the bottom only.
  [[nodiscard]] at::Tensor forward(const at::Tensor& x) const override {
    return conv->forward(at::constant_pad_nd(x, {0, 1, 0, 1}));
  }

  Conv conv;
};

struct Upsample : Stage {
  explicit Upsample(std::int64_t channels) : conv(add_conv(*this, "conv", channels, channels)) {}

  /// CUDA's kernel for the channels-last layout cannot write 2^31 elements, hence contiguous().
  [[nodiscard]] at::Tensor forward(const at::Tensor& x) const override {
    return conv->forward(at::upsample_nearest2d(x.contiguous(), {2 * x.size(2), 2 * x.size(3)}));
  }

  Conv conv;
};

/// This is the encoder or the decoder: a convolution, stages in a row, and a normalised convolution.
class Coder : public torch::nn::Module {
 public:
  [[nodiscard]] at::ScalarType dtype() const { return in_->weight.scalar_type(); }

  [[nodiscard]] at::Tensor forward(const at::Tensor& input) const {
    at::Tensor x = in_->forward(input);
    for (const auto& stage : stages_) {
      x = stage->forward(x);
    }
    x = norm_->forward(x);
    x = at::silu(x);
    return out_->forward(x);
  }

 protected:
  Coder(std::int64_t in, std::int64_t channels, std::int64_t groups)
      : in_(add_conv(*this, "conv_in", in, channels)), channels_(channels), groups_(groups) {}

  void add_resnets(const std::string& block, std::int64_t count, std::int64_t channels) {
    for (std::int64_t i = 0; i < count; ++i) {
      stages_.push_back(add<Resnet>(*this, c10::str(block, ".resnets.", i), channels_, channels, groups_));
      channels_ = channels;
    }
  }

  void add_middle(bool with_attention) {
    add_resnets("mid_block", 2, channels_);
    if (with_attention) {
      stages_.insert(stages_.end() - 1, add<Attention>(*this, "mid_block.attentions.0", channels_, groups_));
    }
  }

  template <typename Resampler>
  void add_resampler(const std::string& path) {
    stages_.push_back(add<Resampler>(*this, path, channels_));
  }

  void add_output(std::int64_t out) {
    norm_ = add_norm(*this, "conv_norm_out", channels_, groups_);
    out_ = add_conv(*this, "conv_out", channels_, out);
  }

 private:
  Conv in_;
  std::vector<std::shared_ptr<Stage>> stages_;
  GroupNorm norm_;
  Conv out_;
  std::int64_t channels_; // The last stage that was added has so many.
  std::int64_t groups_;
};

struct Encoder : Coder {
  explicit Encoder(const VaeOptions& options)
      : Coder(options.in_channels, options.block_out_channels.front(), options.norm_num_groups) {
    const std::size_t levels = options.block_out_channels.size();
    for (std::size_t i = 0; i < levels; ++i) {
      const std::string block = c10::str("down_blocks.", i);
      add_resnets(block, options.layers_per_block, options.block_out_channels[i]);
      if (i + 1 < levels) {
        add_resampler<Downsample>(block + ".downsamplers.0");
      }
    }
    add_middle(options.mid_block_add_attention);
    add_output(2 * options.latent_channels);
  }
};

struct Decoder : Coder {
  explicit Decoder(const VaeOptions& options)
      : Coder(options.latent_channels, options.block_out_channels.back(), options.norm_num_groups) {
    add_middle(options.mid_block_add_attention);
    const std::size_t levels = options.block_out_channels.size();
    for (std::size_t i = 0; i < levels; ++i) {
      const std::string block = c10::str("up_blocks.", i);
      add_resnets(block, options.layers_per_block + 1, options.block_out_channels[levels - 1 - i]);
      if (i + 1 < levels) {
        add_resampler<Upsample>(block + ".upsamplers.0");
      }
    }
    add_output(options.out_channels);
  }
};

struct VaeModule : torch::nn::Module {
  explicit VaeModule(const VaeOptions& options)
      : encoder(add<Encoder>(*this, "encoder", options)),
        quant(options.use_quant_conv
                  ? add_conv(*this, "quant_conv", 2 * options.latent_channels, 2 * options.latent_channels, 1)
                  : nullptr),
        post_quant(options.use_post_quant_conv
                       ? add_conv(*this, "post_quant_conv", options.latent_channels, options.latent_channels, 1)
                       : nullptr),
        decoder(add<Decoder>(*this, "decoder", options)) {}

  std::shared_ptr<Encoder> encoder;
  Conv quant;      // It is null without use_quant_conv.
  Conv post_quant; // It is null without use_post_quant_conv.
  std::shared_ptr<Decoder> decoder;
};

/// A tile's side is cut into this many parts, and the last one overlaps the next tile.
constexpr std::int64_t kTileParts = 4;

std::int64_t latent_tile(std::int64_t pixels, const VaeOptions& options) {
  return pixels <= 0 ? 0 : kTileParts * std::max<std::int64_t>(pixels / options.downscale() / kTileParts, 1);
}

/// Fades the start of `tile`, in place, in from the end of the tile `before` it along `dim`.
void blend(const at::Tensor& before, const at::Tensor& tile, std::int64_t dim, std::int64_t overlap) {
  const std::int64_t extent = std::min({before.size(dim), tile.size(dim), overlap});
  const at::Tensor ramp = at::arange(extent, tile.options().dtype(at::kFloat)) / extent;
  const at::Tensor weight = dim == 2 ? ramp.unsqueeze(1) : ramp;
  const at::Tensor start = tile.narrow(dim, 0, extent);
  start.copy_(before.narrow(dim, -extent, extent) * (1 - weight) + start * weight);
}

/// `code` turns a tile with sides of `in_side` into one with sides of `out_side`. Sides of 0 ask for no tiles.
at::Tensor in_tiles(const std::function<at::Tensor(const at::Tensor&)>& code, const at::Tensor& input,
                    std::int64_t in_side, std::int64_t out_side) {
  if (in_side == 0 || std::max(input.size(2), input.size(3)) <= in_side) {
    return code(input);
  }
  const std::int64_t stride = in_side - (in_side / kTileParts);
  const std::int64_t overlap = out_side / kTileParts;
  std::vector<at::Tensor> rows;
  std::vector<at::Tensor> above;
  for (std::int64_t top = 0; top < input.size(2); top += stride) {
    std::vector<at::Tensor> tiles;
    std::vector<at::Tensor> kept;
    for (std::int64_t left = 0; left < input.size(3); left += stride) {
      const at::Tensor tile = code(input.slice(2, top, top + in_side).slice(3, left, left + in_side));
      if (top > 0) {
        blend(above[tiles.size()], tile, 2, overlap);
      }
      if (left > 0) {
        blend(tiles.back(), tile, 3, overlap);
      }
      tiles.push_back(tile);
      kept.push_back(tile.slice(2, 0, out_side - overlap).slice(3, 0, out_side - overlap));
    }
    rows.push_back(at::cat(kept, 3));
    above = std::move(tiles);
  }
  return at::cat(rows, 2);
}

/// Works channel by channel, since uploading the statistics as a tensor would make the host wait for the device.
at::Tensor map_channels(const at::Tensor& latents, const VaeOptions& options,
                        const std::function<at::Tensor(const at::Tensor&, double shift, double scale)>& map) {
  if (options.latents_mean.empty()) {
    return map(latents, options.shift_factor, options.scaling_factor);
  }
  std::vector<at::Tensor> channels = latents.split(1, -3);
  for (std::size_t i = 0; i < channels.size(); ++i) {
    channels[i] = map(channels[i], options.latents_mean.at(i), options.scaling_factor / options.latents_std.at(i));
  }
  return at::cat(channels, -3);
}

} // namespace

VaeOptions Vae::read_options(const ConfigSource& source) {
  const ConfigFile config(source, "config.json");
  config.require_one_of("_class_name", {"AutoencoderKL"});
  config.require_one_of("act_fn", {"silu", "swish"});
  config.require_one_of("down_block_types", {"DownEncoderBlock2D"});
  config.require_one_of("up_block_types", {"UpDecoderBlock2D"});
  VaeOptions options;
  config.read({{"in_channels", &options.in_channels},
               {"out_channels", &options.out_channels},
               {"block_out_channels", &options.block_out_channels},
               {"layers_per_block", &options.layers_per_block},
               {"latent_channels", &options.latent_channels},
               {"norm_num_groups", &options.norm_num_groups},
               {"scaling_factor", &options.scaling_factor},
               {"shift_factor", &options.shift_factor},
               {"latents_mean", &options.latents_mean},
               {"latents_std", &options.latents_std},
               {"use_quant_conv", &options.use_quant_conv},
               {"use_post_quant_conv", &options.use_post_quant_conv},
               {"mid_block_add_attention", &options.mid_block_add_attention}});
  check_options(options, config.checks());
  for (const char* field : {"down_block_types", "up_block_types"}) {
    std::vector<std::string> types(1);
    config.read({{field, &types}});
    config.checks().require(types.size() == options.block_out_channels.size(), field,
                            "must have as many entries as \"block_out_channels\"");
  }
  return options;
}

Vae::Vae(const VaeOptions& options)
    : ModelWith(options, std::make_shared<VaeModule>(options), {.stem = kDiffusersStem, .alias = older_name}) {}

at::Tensor Vae::encode(const at::Tensor& pixels, std::int64_t tile) const {
  const VaeModule& vae = *module().as<VaeModule>();
  const auto encode_whole = [&](const at::Tensor& part) {
    const at::Tensor moments = vae.encoder->forward(part.to(vae.encoder->dtype()).contiguous());
    return vae.quant ? vae.quant->forward(moments) : moments;
  };
  const std::int64_t side = latent_tile(tile, options());
  return in_tiles(encode_whole, pixels, side * options().downscale(), side);
}

at::Tensor Vae::decode(const at::Tensor& latents, std::int64_t tile) const {
  const VaeModule& vae = *module().as<VaeModule>();
  const auto decode_whole = [&](const at::Tensor& part) {
    const at::Tensor x = part.to(vae.decoder->dtype()).contiguous();
    return vae.decoder->forward(vae.post_quant ? vae.post_quant->forward(x) : x);
  };
  const std::int64_t side = latent_tile(tile, options());
  return in_tiles(decode_whole, latents, side, side * options().downscale());
}

at::Tensor sample_latents(const at::Tensor& moments, const at::Tensor& noise) {
  const std::vector<at::Tensor> mean_log_variance = moments.chunk(2, 1);
  return mean_log_variance[0] + at::exp(mean_log_variance[1].clamp(-30, 20) * 0.5) * noise;
}

at::Tensor normalize_latents(const at::Tensor& latents, const VaeOptions& options) {
  return map_channels(latents, options,
                      [](const at::Tensor& x, double shift, double scale) { return (x - shift) * scale; });
}

at::Tensor denormalize_latents(const at::Tensor& latents, const VaeOptions& options) {
  return map_channels(latents, options,
                      [](const at::Tensor& x, double shift, double scale) { return x / scale + shift; });
}

} // namespace dt::diffusion
