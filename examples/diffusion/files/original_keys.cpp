#include "examples/diffusion/files/original_keys.h"

#include <ATen/ops/cat.h>
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <map>

namespace dt::examples {
namespace {

/// Names a resnet's layers as the original UNet does.
KeyPlace unet_resnet(KeyName& name, const std::string& head) {
  return name.after(head, {{"norm1.", "in_layers.0."},
                           {"conv1.", "in_layers.2."},
                           {"time_emb_proj.", "emb_layers.1."},
                           {"norm2.", "out_layers.0."},
                           {"conv2.", "out_layers.3."},
                           {"conv_shortcut.", "skip_connection."}});
}

BlockCounts counts_of(const std::vector<diffusion::ParameterShape>& parameters) {
  BlockCounts counts;
  const auto count = [](std::int64_t& total, KeyName& name) { total = std::max(total, name.number() + 1); };
  for (const auto& parameter : parameters) {
    KeyName name(parameter.name);
    if (name.take("down_blocks.0.resnets.")) {
      count(counts.layers_per_block, name);
    } else if (name.take("decoder.up_blocks.")) {
      count(counts.levels, name);
    } else if (name.take("controlnet_cond_embedding.blocks.")) {
      count(counts.stem_blocks, name);
    } else if (name.take("up_blocks.")) {
      if (const std::int64_t level = name.number(); name.take("attentions.")) {
        counts.up_levels_with_attention.insert(level);
      }
    }
  }
  return counts;
}

StoredTensor transposed(const StoredTensor& tensor) {
  return {{tensor.shape[1], tensor.shape[0]},
          tensor.dtype,
          [read = tensor.read] { return read().t().contiguous(); },
          tensor.origin};
}

/// Each change but that of the shape undoes itself.
StoredTensor changed(const StoredTensor& tensor, KeyChange change, const std::vector<std::int64_t>& shape) {
  switch (change) {
    case KeyChange::SwapHalves:
      return halves_swapped(tensor);
    case KeyChange::Transpose:
      return transposed(tensor);
    case KeyChange::Convolution:
      return tensor.reshaped(shape);
    case KeyChange::None:
      break;
  }
  return tensor;
}

} // namespace

bool KeyName::take(std::string_view start) {
  const bool found = rest_.starts_with(start);
  rest_.remove_prefix(found ? start.size() : 0);
  return found;
}

std::int64_t KeyName::number() {
  std::int64_t value = 0;
  rest_.remove_prefix(std::from_chars(rest_.data(), rest_.data() + rest_.size(), value).ptr - rest_.data());
  take(".");
  return value;
}

KeyPlace KeyName::after(const std::string& head, std::initializer_list<KeyRename> rules) {
  for (const KeyRename& rule : rules) {
    if (take(rule.from)) {
      return {fmt::format("{}{}{}", head, rule.to, rest_), rule.position, rule.change};
    }
  }
  return {head + std::string(rest_)};
}

KeyPlace same_keys(KeyName name, const BlockCounts& /*counts*/) {
  return name.after("");
}

KeyPlace unet_keys(KeyName name, const BlockCounts& counts) {
  if (const bool down = name.take("down_blocks."); down || name.take("up_blocks.")) {
    const std::int64_t level = name.number();
    const auto block = [&](std::int64_t layer) {
      const std::int64_t place = level * (counts.layers_per_block + 1) + layer;
      return down ? fmt::format("input_blocks.{}.", place + 1) : fmt::format("output_blocks.{}.", place);
    };
    if (name.take("resnets.")) {
      return unet_resnet(name, block(name.number()) + "0.");
    }
    if (name.take("attentions.")) {
      return name.after(block(name.number()) + "1.");
    }
    return name.after(block(counts.layers_per_block),
                      {{"downsamplers.0.conv.", "0.op."},
                       {"upsamplers.0.", counts.up_levels_with_attention.contains(level) ? "2." : "1."}});
  }
  if (name.take("mid_block.resnets.")) {
    return unet_resnet(name, fmt::format("middle_block.{}.", 2 * name.number()));
  }
  if (name.take("controlnet_down_blocks.")) {
    return name.after(fmt::format("zero_convs.{}.0.", name.number()));
  }
  if (name.take("controlnet_cond_embedding.")) {
    // An activation follows each convolution, and is counted.
    std::int64_t place = 0;
    if (name.take("blocks.")) {
      place = name.number() + 1;
    } else if (name.take("conv_out.")) {
      place = counts.stem_blocks + 1;
    }
    return name.after(fmt::format("input_hint_block.{}.", 2 * place), {{"conv_in.", ""}});
  }
  return name.after("", {{"conv_in.", "input_blocks.0.0."},
                         {"time_embedding.linear_1.", "time_embed.0."},
                         {"time_embedding.linear_2.", "time_embed.2."},
                         {"add_embedding.linear_1.", "label_emb.0.0."},
                         {"add_embedding.linear_2.", "label_emb.0.2."},
                         {"mid_block.attentions.0.", "middle_block.1."},
                         {"controlnet_mid_block.", "middle_block_out.0."},
                         {"conv_norm_out.", "out.0."},
                         {"conv_out.", "out.2."}});
}

KeyPlace vae_keys(KeyName name, const BlockCounts& counts) {
  const bool encoder = name.take("encoder.");
  if (!encoder && !name.take("decoder.")) {
    return name.after("");
  }
  std::string head = encoder ? "encoder." : "decoder.";
  if (name.take("mid_block.attentions.0.")) {
    return name.after(head + "mid.attn_1.", {{"group_norm.", "norm."},
                                             {"to_q.", "q.", 0, KeyChange::Convolution},
                                             {"to_k.", "k.", 0, KeyChange::Convolution},
                                             {"to_v.", "v.", 0, KeyChange::Convolution},
                                             {"to_out.0.", "proj_out.", 0, KeyChange::Convolution}});
  }
  if (name.take("mid_block.resnets.")) {
    head += fmt::format("mid.block_{}.", name.number() + 1);
  } else if (name.take("down_blocks.")) {
    head += fmt::format("down.{}.", name.number());
  } else if (name.take("up_blocks.")) {
    head += fmt::format("up.{}.", counts.levels - 1 - name.number());
  }
  if (name.take("resnets.")) {
    head += fmt::format("block.{}.", name.number());
  }
  return name.after(head, {{"conv_shortcut.", "nin_shortcut."},
                           {"downsamplers.0.", "downsample."},
                           {"upsamplers.0.", "upsample."},
                           {"conv_norm_out.", "norm_out."}});
}

KeyPlace open_clip_keys(KeyName name, const BlockCounts& /*counts*/) {
  name.take("text_model.");
  if (name.take("encoder.layers.")) {
    return name.after(fmt::format("transformer.resblocks.{}.", name.number()),
                      {{"self_attn.q_proj.", "attn.in_proj_", 0},
                       {"self_attn.k_proj.", "attn.in_proj_", 1},
                       {"self_attn.v_proj.", "attn.in_proj_", 2},
                       {"self_attn.", "attn."},
                       {"layer_norm", "ln_"},
                       {"mlp.fc1.", "mlp.c_fc."},
                       {"mlp.fc2.", "mlp.c_proj."}});
  }
  return name.after("", {{"embeddings.position_embedding.weight", "positional_embedding"},
                         {"embeddings.", ""},
                         {"final_layer_norm.", "ln_final."},
                         {"text_projection.weight", "text_projection", 0, KeyChange::Transpose}});
}

std::vector<std::int64_t> Link::shape() const {
  std::vector<std::int64_t> sizes = members.front().shape;
  for (std::size_t i = 1; i < members.size(); ++i) {
    sizes[0] += members[i].shape[0];
  }
  if (change == KeyChange::Transpose) {
    std::ranges::reverse(sizes);
  } else if (change == KeyChange::Convolution && sizes.size() == 2) {
    sizes.resize(4, 1);
  }
  return sizes;
}

std::vector<Link> links_of(Scheme scheme, const std::vector<diffusion::ParameterShape>& parameters) {
  const BlockCounts counts = counts_of(parameters);
  std::vector<Link> links;
  std::map<std::string, std::size_t> known;
  for (const auto& parameter : parameters) {
    const KeyPlace place = scheme(KeyName(parameter.name), counts);
    const auto [entry, added] = known.try_emplace(place.key, links.size());
    if (added) {
      links.push_back({place.key, {}, place.change});
    }
    auto& members = links[entry->second].members;
    members.resize(std::max<std::size_t>(members.size(), place.position + 1));
    members[place.position] = parameter;
  }
  return links;
}

void split_original(const Link& link, const StoredTensor& original, Weights& weights) {
  if (link.members.size() == 1) {
    weights.set(link.members[0].name, changed(original, link.change, link.members[0].shape));
    return;
  }
  std::int64_t row = 0;
  for (const auto& [name, shape] : link.members) {
    weights.set(name, original.rows(row, shape[0]));
    row += shape[0];
  }
}

StoredTensor join_original(const Link& link, const Weights& weights) {
  std::vector<StoredTensor> parts;
  for (const auto& member : link.members) {
    parts.push_back(weights.at(member.name));
  }
  return changed(stacked(parts), link.change, link.shape());
}

StoredTensor stacked(const std::vector<StoredTensor>& parts) {
  StoredTensor whole = parts.front();
  if (parts.size() == 1) {
    return whole;
  }
  for (std::size_t i = 1; i < parts.size(); ++i) {
    whole.shape[0] += parts[i].shape[0];
    whole.dtype = c10::promoteTypes(whole.dtype, parts[i].dtype);
  }
  whole.read = [parts] {
    std::vector<at::Tensor> tensors;
    for (const StoredTensor& part : parts) {
      tensors.push_back(part.read());
    }
    return at::cat(tensors);
  };
  return whole;
}

StoredTensor halves_swapped(const StoredTensor& tensor) {
  const std::int64_t half = tensor.shape[0] / 2;
  return stacked({tensor.rows(half, half), tensor.rows(0, half)});
}

} // namespace dt::examples
