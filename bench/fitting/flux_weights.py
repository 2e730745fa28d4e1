"""Writes a pipeline of FLUX.1-dev's size with random weights, 34 GB in all. It needs torch, but not diffusers."""

import argparse
from pathlib import Path

import pipelines
from pipelines import Config, Shapes


def layer(name: str, *shape: int) -> Shapes:
    """A linear layer, a convolution or a norm, with its bias."""
    return {f"{name}.weight": list(shape), f"{name}.bias": [shape[0]]}


def transformer(config: Config) -> Shapes:
    head, patch, frequencies = 128, 64, 256
    width = head * config["num_attention_heads"]
    shapes = layer("x_embedder", width, patch) | layer("context_embedder", width, config["joint_attention_dim"])
    for name, inputs in (
        ("timestep", frequencies),
        ("guidance", frequencies),
        ("text", config["pooled_projection_dim"]),
    ):
        shapes |= layer(f"time_text_embed.{name}_embedder.linear_1", width, inputs)
        shapes |= layer(f"time_text_embed.{name}_embedder.linear_2", width, width)
    for block in (f"transformer_blocks.{index}" for index in range(config["num_layers"])):
        for name in ("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"):
            shapes |= layer(f"{block}.attn.{name}", width, width)
        shapes |= {f"{block}.attn.norm_{name}.weight": [head] for name in ("q", "k", "added_q", "added_k")}
        for stream in ("", "_context"):
            shapes |= layer(f"{block}.norm1{stream}.linear", 6 * width, width)
            shapes |= layer(f"{block}.ff{stream}.net.0.proj", 4 * width, width)
            shapes |= layer(f"{block}.ff{stream}.net.2", width, 4 * width)
    for block in (f"single_transformer_blocks.{index}" for index in range(config["num_single_layers"])):
        for name, outputs in (
            ("norm.linear", 3),
            ("proj_mlp", 4),
            ("attn.to_q", 1),
            ("attn.to_k", 1),
            ("attn.to_v", 1),
        ):
            shapes |= layer(f"{block}.{name}", outputs * width, width)
        shapes |= {f"{block}.attn.norm_{name}.weight": [head] for name in ("q", "k")}
        shapes |= layer(f"{block}.proj_out", width, 5 * width)
    return shapes | layer("norm_out.linear", 2 * width, width) | layer("proj_out", patch, width)


def resnet(name: str, outputs: int, inputs: int) -> Shapes:
    shapes = layer(f"{name}.norm1", inputs) | layer(f"{name}.conv1", outputs, inputs, 3, 3)
    shapes |= layer(f"{name}.norm2", outputs) | layer(f"{name}.conv2", outputs, outputs, 3, 3)
    return shapes if inputs == outputs else shapes | layer(f"{name}.conv_shortcut", outputs, inputs, 1, 1)


def vae(config: Config) -> Shapes:
    channels, latents, depth = config["block_out_channels"], config["latent_channels"], config["layers_per_block"]
    shapes: Shapes = {}
    for half, way, widths, resnets, inputs, outputs in (
        ("encoder", "down", channels, depth, 3, 2 * latents),
        ("decoder", "up", channels[::-1], depth + 1, latents, 3),
    ):
        shapes |= layer(f"{half}.conv_in", widths[0], inputs, 3, 3)
        for level, width in enumerate(widths):
            block = f"{half}.{way}_blocks.{level}"
            for index in range(resnets):
                shapes |= resnet(f"{block}.resnets.{index}", width, width if index else widths[max(level - 1, 0)])
            if level + 1 < len(widths):
                shapes |= layer(f"{block}.{way}samplers.0.conv", width, width, 3, 3)
        middle, widest = f"{half}.mid_block", channels[-1]
        shapes |= resnet(f"{middle}.resnets.0", widest, widest) | resnet(f"{middle}.resnets.1", widest, widest)
        shapes |= layer(f"{middle}.attentions.0.group_norm", widest)
        for name in ("to_q", "to_k", "to_v", "to_out.0"):
            shapes |= layer(f"{middle}.attentions.0.{name}", widest, widest)
        shapes |= layer(f"{half}.conv_norm_out", widths[-1]) | layer(f"{half}.conv_out", outputs, widths[-1], 3, 3)
    return shapes


def clip(config: Config) -> Shapes:
    width, inner = config["hidden_size"], config["intermediate_size"]
    shapes = {
        "text_model.embeddings.token_embedding.weight": [49408, width],
        "text_model.embeddings.position_embedding.weight": [77, width],
    }
    for block in (f"text_model.encoder.layers.{index}" for index in range(config["num_hidden_layers"])):
        for name in ("q", "k", "v", "out"):
            shapes |= layer(f"{block}.self_attn.{name}_proj", width, width)
        shapes |= layer(f"{block}.layer_norm1", width) | layer(f"{block}.layer_norm2", width)
        shapes |= layer(f"{block}.mlp.fc1", inner, width) | layer(f"{block}.mlp.fc2", width, inner)
    return shapes | layer("text_model.final_layer_norm", width)


def t5(config: Config) -> Shapes:
    width, inner, heads = config["d_model"], config["d_ff"], config["num_heads"]
    shapes = {"shared": [32128, width], "encoder.block.0.layer.0.SelfAttention.relative_attention_bias": [32, heads]}
    for block in (f"encoder.block.{index}.layer" for index in range(config["num_layers"])):
        shapes |= {f"{block}.0.SelfAttention.{name}": [64 * heads, width] for name in "qkv"}
        shapes |= {f"{block}.0.SelfAttention.o": [width, 64 * heads], f"{block}.0.layer_norm": [width]}
        shapes |= {f"{block}.1.DenseReluDense.{name}": [inner, width] for name in ("wi_0", "wi_1")}
        shapes |= {f"{block}.1.DenseReluDense.wo": [width, inner], f"{block}.1.layer_norm": [width]}
    shapes["encoder.final_layer_norm"] = [width]
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def shapes_of(config: Config) -> Shapes:
    """For the configs of pipelines.flux(). The numbers that those leave out are the libraries' defaults."""
    models = {"FluxTransformer2DModel": transformer, "AutoencoderKL": vae, "CLIPTextModel": clip, "T5EncoderModel": t5}
    return models[pipelines.class_of(config)](config)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sparse", action="store_true", help="write zeros that take no room, for the stand-in GPU")
    arguments = parser.parse_args()
    pipelines.write_weights(pipelines.flux(), arguments.folder, shapes_of, arguments.sparse)
