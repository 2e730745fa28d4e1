"""A plain FLUX ControlNet trainer on diffusers and accelerate, with the recipe of diffusers' script and dt's draws.

All weights are resident. Captions are encoded first, and an image when it is first met.
The one argument is the flags, as JSON.
"""

import functools
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import accelerate
import diffusers
import numpy as np
import torch
from PIL import Image

from suite import ROOT

sys.path.append(str(ROOT / "tests/examples"))
from reference_trainer import derive, fit_square, shuffled  # type: ignore[import-not-found]


def main() -> None:
    flags = json.loads(sys.argv[1])
    library: Any = diffusers
    accelerator = accelerate.Accelerator(mixed_precision=flags["mixed_precision"], cpu=flags["device"] == "cpu")
    device, dtype = accelerator.device, torch.bfloat16 if flags["mixed_precision"] == "bf16" else torch.float32
    if device.type != flags["device"]:  # accelerate falls back to the CPU without a word.
        sys.exit("This Python's torch cannot use the GPU. Install one that suits the driver.")
    pipeline = library.FluxPipeline.from_pretrained(flags["pretrained_model_name_or_path"], torch_dtype=dtype)
    pipeline.to(device)
    transformer, vae, scheduler = pipeline.transformer.requires_grad_(False), pipeline.vae, pipeline.scheduler
    controlnet = library.FluxControlNetModel.from_transformer(
        transformer,
        num_layers=flags["num_double_layers"],
        num_single_layers=flags["num_single_layers"],
        attention_head_dim=transformer.config.attention_head_dim,
        num_attention_heads=transformer.config.num_attention_heads,
    )
    optimizer = torch.optim.AdamW(controlnet.parameters(), flags["learning_rate"], fused=True)
    controlnet, optimizer = accelerator.prepare(controlnet.train(), optimizer)
    listing = Path(flags["jsonl_for_train"])
    rows = [json.loads(line) for line in listing.read_text().splitlines()]
    with torch.no_grad():
        texts = {
            caption: pipeline.encode_prompt(caption, None, max_sequence_length=flags["max_sequence_length"])
            for caption in {row["text"] for row in rows}
        }

    @functools.cache
    def encoded(name: str) -> Any:
        image = fit_square(Image.open(listing.parent / name), flags["resolution"])
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
        with torch.no_grad():
            return vae.encode(pixels.to(device, dtype)).latent_dist

    def tokens(name: str, generator: torch.Generator) -> Any:
        moments = encoded(name)
        latents = moments.mean + moments.std * torch.randn(moments.mean.shape, generator=generator).to(device)
        latents = (latents - (vae.config.shift_factor or 0)) * vae.config.scaling_factor
        return pipeline._pack_latents(latents, *latents.shape)

    side = flags["resolution"] // pipeline.vae_scale_factor // 2
    image_ids = pipeline._prepare_latent_image_ids(1, side, side, device, torch.float32)
    for step in itertools.count():
        epoch, turn = divmod(step, len(rows))
        row = rows[shuffled(len(rows), derive(flags["seed"], 0, epoch))[turn]]
        generator = torch.Generator().manual_seed(derive(flags["seed"], 1, step, 0))
        clean, condition = tokens(row["image"], generator), tokens(row["conditioning_image"], generator)
        noise = torch.randn(clean.shape, generator=generator).to(device)
        level = int(torch.randn(1, generator=generator).sigmoid() * scheduler.config.num_train_timesteps)
        text, pooled, text_ids = texts[row["text"]]
        inputs = {
            "hidden_states": clean.lerp(noise, float(scheduler.sigmas[level])).to(dtype),
            "timestep": (scheduler.timesteps[level][None] / 1000).to(device),
            "guidance": torch.full([1], flags["guidance_scale"], device=device)
            if transformer.config.guidance_embeds
            else None,
            "encoder_hidden_states": text,
            "pooled_projections": pooled,
            "txt_ids": text_ids,
            "img_ids": image_ids,
            "return_dict": False,
        }
        residuals = controlnet(**inputs, controlnet_cond=condition)[0]
        (velocity,) = transformer(**inputs, controlnet_block_samples=[residual.to(dtype) for residual in residuals])
        loss = torch.nn.functional.mse_loss(velocity.float(), noise - clean)
        accelerator.backward(loss)
        norm = accelerator.clip_grad_norm_(controlnet.parameters(), flags["max_grad_norm"])
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps({"loss": loss.item(), "grad_norm": float(norm)}), flush=True)


if __name__ == "__main__":
    main()
