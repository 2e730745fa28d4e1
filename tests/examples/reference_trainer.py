"""The same training in plain PyTorch on diffusers' models, with the random draws that the manual states."""

import math

import diffusers
import numpy as np
import torch
from diffusers.training_utils import compute_density_for_timestep_sampling
from PIL import Image
from rows import read_rows


def derive(seed, *indices):
    for index in indices:
        bits = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        seed = bits ^ bits >> 31
    return seed


def shuffled(count, seed):
    order = list(range(count))
    for drawn, left in enumerate(range(count, 1, -1)):
        other = derive(seed, drawn) % left
        order[left - 1], order[other] = order[other], order[left - 1]
    return order


def fit_square(image, side, resample=Image.Resampling.LANCZOS):
    """torchvision's Resize and CenterCrop."""
    width, height = (int(side * size / min(image.size)) for size in image.size)
    left, top = round((width - side) / 2), round((height - side) / 2)
    return image.resize((width, height), resample).crop((left, top, left + side, top + side))


def load_pipeline(base, controlnet):
    pipeline = diffusers.FluxControlNetPipeline.from_pretrained(base, controlnet=controlnet)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def sample_loss(pipeline, flags, row, seed):
    generator = torch.Generator().manual_seed(seed)

    def tokens(column):
        image = fit_square(Image.open(flags["jsonl_for_train"].parent / row[column]), flags["resolution"])
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
        latents = pipeline.vae.encode(pixels).latent_dist.sample(generator)
        latents = (latents - pipeline.vae.config.shift_factor) * pipeline.vae.config.scaling_factor
        return pipeline._pack_latents(latents, *latents.shape)

    with torch.no_grad():
        clean, condition = tokens("image"), tokens("conditioning_image")
        captions = row["text"] if isinstance(row["text"], list) else [row["text"]]
        dropped = derive(seed, 1) / 2**64 < flags.get("proportion_empty_prompts", 0)
        caption = "" if dropped else captions[derive(seed, 0) % len(captions)]
        text, pooled, text_ids = pipeline.encode_prompt(caption, None)
    noise = torch.randn(clean.shape, generator=generator)
    scheme = flags.get("weighting_scheme", "logit_normal")
    place = compute_density_for_timestep_sampling(
        scheme, 1, flags.get("logit_mean", 0.0), flags.get("logit_std", 1.0), 1.29, generator=generator
    )
    level = (place * pipeline.scheduler.config.num_train_timesteps).long()
    sigma = pipeline.scheduler.sigmas[level]
    # A 16-bit model rounds its timestep twice, and the sinusoids make much of that. Other rounding is left out.
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(flags.get("mixed_precision"), torch.float32)
    timestep = pipeline.scheduler.timesteps[level] / 1000
    if dtype != torch.float32:
        timestep = (timestep.to(dtype) * 1000).float() / 1000
    side = math.isqrt(clean.shape[1])
    inputs = {
        "hidden_states": (1 - sigma) * clean + sigma * noise,
        "timestep": timestep,
        "guidance": torch.tensor([flags["guidance_scale"]]),
        "encoder_hidden_states": text,
        "pooled_projections": pooled,
        "txt_ids": text_ids,
        "img_ids": pipeline._prepare_latent_image_ids(1, side, side, "cpu", torch.float32),
        "return_dict": False,
    }
    double, single = pipeline.controlnet(**inputs, controlnet_cond=condition)
    velocity = pipeline.transformer(**inputs, controlnet_block_samples=double, controlnet_single_block_samples=single)
    return torch.nn.functional.mse_loss(velocity[0], noise - clean)


def train_with_diffusers(flags, skipped=()):
    """Returns the lists of loss, lr and grad_norm by name, and the final weights. `skipped` steps change nothing."""
    base = flags["pretrained_model_name_or_path"]
    transformer = diffusers.FluxTransformer2DModel.from_pretrained(base / "transformer")
    controlnet = diffusers.FluxControlNetModel.from_transformer(
        transformer,
        num_layers=flags["num_double_layers"],
        num_single_layers=flags["num_single_layers"],
        attention_head_dim=transformer.config.attention_head_dim,
        num_attention_heads=transformer.config.num_attention_heads,
    )
    pipeline = load_pipeline(base, controlnet)
    pipeline.transformer.requires_grad_(False)
    seed, batch, steps = flags["seed"], flags["train_batch_size"], flags["max_train_steps"]
    rate = flags["learning_rate"] * (batch if flags.get("scale_lr") else 1)
    betas = (flags.get("adam_beta1", 0.9), flags.get("adam_beta2", 0.999))
    decay = flags.get("adam_weight_decay", 0.01)
    optimizer = torch.optim.AdamW(controlnet.parameters(), rate, betas, flags["adam_epsilon"], decay)
    schedule = diffusers.get_scheduler(flags["lr_scheduler"], optimizer, None, flags["lr_warmup_steps"], steps)

    rows = read_rows(flags["jsonl_for_train"])
    metrics = {"loss": [], "lr": [], "grad_norm": []}
    for step in range(steps):
        epoch, turn = divmod(step, math.ceil(len(rows) / batch))
        order = shuffled(len(rows), derive(seed, 0, epoch))
        losses = [
            sample_loss(pipeline, flags, rows[order[(turn * batch + place) % len(rows)]], derive(seed, 1, step, place))
            for place in range(batch)
        ]
        loss = torch.stack(losses).mean()
        loss.backward()
        metrics["loss"].append(loss.item())
        metrics["lr"].append(schedule.get_last_lr()[0])
        metrics["grad_norm"].append(
            float(torch.nn.utils.clip_grad_norm_(controlnet.parameters(), flags["max_grad_norm"]))
        )
        if step not in skipped:
            optimizer.step()
            schedule.step()
        optimizer.zero_grad()
    return metrics, controlnet.state_dict()
