"""Pipelines with the published models' dimensions: their configs alone, or with random weights."""

import json
import math
import shutil
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

ROOT = Path(__file__).resolve().parents[2]
# The demo's small vocabularies stand in for the published ones. Only the number of tokens bears on memory.
TOKENIZERS = ROOT / "examples/train_controlnet/demo/base"

Config = dict[str, Any]
Pipeline = dict[str, Config]
Shapes = dict[str, list[int]]


def clip(width: int, layers: int, **more: object) -> Config:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64}
    fixed = {"architectures": ["CLIPTextModel"], "model_type": "clip_text_model", "eos_token_id": 2}
    return {**fixed, **sizes, "num_hidden_layers": layers, "projection_dim": width, **more}


def vae(width: int, **more: object) -> Config:
    return {
        "_class_name": "AutoencoderKL",
        "block_out_channels": [width, 2 * width, 4 * width, 4 * width],
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "layers_per_block": 2,
        **more,
    }


def flux(narrower: int = 1) -> Pipeline:
    """FLUX.1-dev, with every width divided by `narrower`."""
    return {
        "model_index": {"_class_name": "FluxPipeline"},
        "scheduler": {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 3.0, "use_dynamic_shifting": True},
        "transformer": {
            "_class_name": "FluxTransformer2DModel",
            "num_layers": 19,
            "num_single_layers": 38,
            "num_attention_heads": 24 // narrower,
            "joint_attention_dim": 4096 // narrower,
            "pooled_projection_dim": 768 // narrower,
            "guidance_embeds": True,
        },
        "vae": vae(128 // narrower, latent_channels=16, use_quant_conv=False, use_post_quant_conv=False),
        "text_encoder": clip(768 // narrower, 12),
        "text_encoder_2": {
            "architectures": ["T5EncoderModel"],
            "model_type": "t5",
            "d_model": 4096 // narrower,
            "d_ff": 10240 // narrower,
            "num_heads": 64 // narrower,
            "num_layers": 24,
            "feed_forward_proj": "gated-gelu",
        },
    }


NOISE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


def sd15(narrower: int = 1) -> Pipeline:
    return {
        "model_index": {"_class_name": "StableDiffusionPipeline"},
        "scheduler": {"_class_name": "PNDMScheduler", "skip_prk_steps": True, **NOISE},
        "unet": {
            "_class_name": "UNet2DConditionModel",
            "block_out_channels": [width // narrower for width in (320, 640, 1280, 1280)],
            "cross_attention_dim": 768 // narrower,
            "sample_size": 64,
        },
        "vae": vae(128 // narrower),
        "text_encoder": clip(768 // narrower, 12),
    }


def sdxl() -> Pipeline:
    return {
        "model_index": {"_class_name": "StableDiffusionXLPipeline"},
        "scheduler": {"_class_name": "EulerDiscreteScheduler", "timestep_spacing": "leading", **NOISE},
        "unet": {
            "_class_name": "UNet2DConditionModel",
            "block_out_channels": [320, 640, 1280],
            "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
            "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
            "transformer_layers_per_block": [1, 2, 10],
            "attention_head_dim": [5, 10, 20],
            "cross_attention_dim": 2048,
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": 2816,
            "sample_size": 128,
        },
        "vae": vae(128, scaling_factor=0.13025),
        "text_encoder": clip(768, 12),
        "text_encoder_2": clip(1280, 32, architectures=["CLIPTextModelWithProjection"], hidden_act="gelu"),
    }


def class_of(config: Config) -> str:
    return str(config.get("_class_name") or config["architectures"][0])


def write_configs(pipeline: Pipeline, folder: Path) -> Path:
    """Enough for --dry_run."""
    index = dict(pipeline["model_index"])
    for name, config in pipeline.items():
        if name == "model_index":
            continue
        (folder / name).mkdir(parents=True, exist_ok=True)
        file = "scheduler_config.json" if name == "scheduler" else "config.json"
        (folder / name / file).write_text(json.dumps(config))
        index[name] = ["diffusers" if "_class_name" in config else "transformers", class_of(config)]
        if name.startswith("text_encoder"):
            t5 = config["model_type"] == "t5"
            tokenizer = folder / name.replace("text_encoder", "tokenizer")
            shutil.copytree(TOKENIZERS / ("tokenizer_2" if t5 else "tokenizer"), tokenizer, dirs_exist_ok=True)
            settings = json.loads((tokenizer / "tokenizer_config.json").read_text())
            (tokenizer / "tokenizer_config.json").write_text(
                json.dumps(settings | {"model_max_length": 512 if t5 else 77})
            )
            index[tokenizer.name] = ["transformers", settings["tokenizer_class"]]
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def reference_shapes(config: Config) -> Shapes:
    # Imported here, so that a dry run does not wait for them.
    import diffusers
    import torch
    import transformers

    with torch.device("meta"):
        if "_class_name" in config:
            model = getattr(diffusers, class_of(config)).from_config(config)
        else:
            kind = getattr(transformers, class_of(config))
            model = kind(kind.config_class.from_dict(config))
    return {key: list(parameter.shape) for key, parameter in model.named_parameters()}


def write_values(file: BinaryIO, shapes: Shapes) -> None:
    """Random bf16 values that keep activations in range, written a tensor at a time."""
    import torch

    pool = torch.randn((1 << 22) + 1, generator=torch.Generator().manual_seed(0))
    twice = pool.repeat(2)
    for number, (key, shape) in enumerate(shapes.items()):
        count = math.prod(shape)
        values = twice.narrow(0, -7919 * number % len(pool), min(count, len(pool)))
        if len(shape) > 1:
            values = values * (0.5 / math.prod(shape[1:]) ** 0.5)
        else:
            values = values * 0.02 + (0 if key.endswith("bias") else 1)
        block = values.bfloat16().view(torch.uint8).numpy().data
        for start in range(0, 2 * count, len(block)):
            file.write(block[: 2 * count - start])


def write_weights(
    pipeline: Pipeline, folder: Path, shapes_of: Callable[[Config], Shapes] = reference_shapes, sparse: bool = False
) -> Path:
    """Sparse files take no room on the disk, and their weights are zeros."""
    write_configs(pipeline, folder)
    for name, config in pipeline.items():
        if name in ("model_index", "scheduler"):
            continue
        shapes = shapes_of(config)
        header, end = {}, 0
        for key, shape in shapes.items():
            header[key] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        stem = "diffusion_pytorch_model" if "_class_name" in config else "model"
        with (folder / name / f"{stem}.safetensors").open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            if sparse:
                file.truncate(file.tell() + end)
            else:
                write_values(file, shapes)
    return folder
