"""Tiny Stable Diffusion 1, 2 and XL pipelines with random weights, saved by diffusers and transformers themselves.

Each has what sets its published model apart. All draw 64 x 64 pixels from 8 x 8 latents.
"""

import json
from pathlib import Path

import diffusers
import transformers
from support import tiny_flux
from support.tiny_flux import randomize, write_clip_vocabulary

VAE = tiny_flux.VAE | {
    "scaling_factor": 0.18215,
    "shift_factor": None,
    "use_quant_conv": True,
    "use_post_quant_conv": True,
    "sample_size": 64,
}
CLIP = {"sd1": tiny_flux.CLIP, "sd2": tiny_flux.CLIP | {"hidden_size": 24, "hidden_act": "gelu"}}
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}

_SD1 = {
    "sample_size": 8,
    "block_out_channels": (16, 32, 32),
    "down_block_types": ("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "attention_head_dim": 2,
    "cross_attention_dim": 20,
}
_SD2 = _SD1 | {"attention_head_dim": (2, 4, 4), "cross_attention_dim": 24, "use_linear_projection": True}
UNET = {
    "sd1": _SD1,
    "sd2": _SD2 | {"upcast_attention": True},
    "sdxl": _SD2
    | {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        "transformer_layers_per_block": (1, 1, 2),
        "cross_attention_dim": 20 + 24,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 12 + 6 * 8,
    },
}


def _text_parts(folder: Path, like, suffix="", kind=transformers.CLIPTextModel):
    write_clip_vocabulary(folder / f"tokenizer{suffix}")
    padding = {"pad_token": "!"} if like == "sd2" else {}
    tokenizer = transformers.CLIPTokenizer.from_pretrained(
        folder / f"tokenizer{suffix}", model_max_length=77, **padding
    )
    config = transformers.CLIPTextConfig(vocab_size=len(tokenizer), projection_dim=12, **CLIP[like])
    return {f"tokenizer{suffix}": tokenizer, f"text_encoder{suffix}": randomize(kind(config), seed=len(suffix))}


def _save(folder: Path, family, scheduler) -> Path:
    diffusers.StableDiffusionPipeline(
        vae=randomize(diffusers.AutoencoderKL(**VAE)),
        unet=randomize(diffusers.UNet2DConditionModel(**UNET[family])),
        scheduler=scheduler,
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
        **_text_parts(folder, family),
    ).save_pretrained(folder)
    # The published files are older than this setting, so each sampler spaces its steps in its own way.
    file = folder / "scheduler" / "scheduler_config.json"
    config = json.loads(file.read_text()) | {"clip_sample": False}
    del config["timestep_spacing"]
    file.write_text(json.dumps(config, indent=2))
    return folder


def save_tiny_sd1(folder: Path) -> Path:
    return _save(folder, "sd1", diffusers.PNDMScheduler(skip_prk_steps=True, **BETAS))


def save_tiny_sd2(folder: Path) -> Path:
    scheduler = diffusers.DDIMScheduler(
        prediction_type="v_prediction", clip_sample=False, set_alpha_to_one=False, **BETAS
    )
    return _save(folder, "sd2", scheduler)


def save_tiny_sdxl(folder: Path) -> Path:
    diffusers.StableDiffusionXLPipeline(
        vae=randomize(diffusers.AutoencoderKL(**VAE | {"scaling_factor": 0.13025})),
        unet=randomize(diffusers.UNet2DConditionModel(**UNET["sdxl"])),
        scheduler=diffusers.EulerDiscreteScheduler(timestep_spacing="leading", **BETAS),
        **_text_parts(folder, "sd1"),
        **_text_parts(folder, "sd2", "_2", transformers.CLIPTextModelWithProjection),
    ).save_pretrained(folder)
    return folder
