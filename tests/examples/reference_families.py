"""The recipes of diffusers' ControlNet and DreamBooth scripts in plain PyTorch, with the draws that the manual states.

Each sample is done by itself, and the pipelines' own methods encode the text.
"""

import itertools
import math
from pathlib import Path

import diffusers
import numpy as np
import peft
import prodigyopt
import torch
from diffusers.training_utils import compute_density_for_timestep_sampling, compute_loss_weighting_for_sd3, compute_snr
from PIL import Image, ImageOps
from reference_captions import drawn_caption, encode_caption
from reference_trainer import derive, shuffled
from rows import read_rows
from support.images import blended
from transformers.optimization import Adafactor

# The defaults in which the scripts differ.
_SMALL_DECAY = {"adam_weight_decay": 1e-4, "adam_weight_decay_text_encoder": 1e-3, "text_encoder_lr": 5e-6}
SCRIPTS = {
    "train_controlnet.py": {"image_interpolation_mode": "bilinear"},
    "train_controlnet_sdxl.py": {"image_interpolation_mode": "lanczos"},
    "train_dreambooth.py": {"image_interpolation_mode": "bilinear"},
    "train_dreambooth_lora.py": {"image_interpolation_mode": "lanczos", "rank": 4},
    "train_dreambooth_lora_sdxl.py": {"image_interpolation_mode": "lanczos", "rank": 4, **_SMALL_DECAY},
    "train_dreambooth_lora_flux.py": {
        "image_interpolation_mode": "bilinear",
        "rank": 4,
        "lora_alpha": 4,
        **_SMALL_DECAY,
    },
}
UNET_TARGETS = ["to_q", "to_k", "to_v", "to_out.0"]
FLUX_TARGETS = [
    *(f"attn.{name}" for name in (*UNET_TARGETS, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")),
    *(f"{stream}.net.{layer}" for stream in ("ff", "ff_context") for layer in ("0.proj", "2")),
]
CLIP_TARGETS = ["q_proj", "k_proj", "v_proj", "out_proj"]
# Streams of the run's seed, and of a sample's.
SHUFFLES, DRAWS, INITIAL_WEIGHTS, CLASS_IMAGES, HELD_OUT_IMAGES, HELD_OUT_NOISE = 0, 1, 3, 4, 5, 6
SUBSET, CLASS_IMAGE_OF_A_SAMPLE = 2, 4
HELD_OUT_LEVELS = [0.2, 0.4, 0.6, 0.8]


def open_pipeline(folder, flags, **parts):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    if parts:
        kind = "StableDiffusionXLControlNetPipeline" if is_sdxl(pipeline) else "StableDiffusionControlNetPipeline"
        pipeline = getattr(diffusers, kind).from_pipe(pipeline, **parts)
    pipeline.set_progress_bar_config(disable=True)
    pipeline.text_encoder.config.use_attention_mask = flags.get("text_encoder_use_attention_mask", False)
    pipeline.tokenizer.model_max_length = min(flags.get("tokenizer_max_length", 77), 77)
    return pipeline


def is_flux(pipeline):
    return "transformer" in pipeline.components


def is_sdxl(pipeline):
    return "text_encoder_2" in pipeline.components and not is_flux(pipeline)


def clips(pipeline):
    """Each CLIP with its tokenizer."""
    return [
        (pipeline.components[f"text_encoder{end}"], pipeline.components[f"tokenizer{end}"])
        for end in (["", "_2"] if is_sdxl(pipeline) else [""])
    ]


def generator_for(seed, name):
    return torch.Generator().manual_seed(derive(seed, *name.encode()))


def to_tensor(image):
    """From 0 to 1."""
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)[None] / 255


class Crop:
    """Scales an image to cover `size`, may mirror it, and cuts `size` out."""

    def __init__(self, original, size, flags, seed=None):
        self.original, self.size = original, size
        self.filter = Image.Resampling[flags["image_interpolation_mode"].upper()]
        self.scaled = (
            max(size[0], original[0] * size[1] // original[1]),
            max(size[1], original[1] * size[0] // original[0]),
        )
        spare_width, spare_height = self.scaled[0] - size[0], self.scaled[1] - size[1]
        self.top, self.left = round(spare_height / 2), round(spare_width / 2)
        if seed is not None and not flags.get("center_crop"):
            self.top, self.left = derive(seed, 1) % (spare_height + 1), derive(seed, 2) % (spare_width + 1)
        self.flipped = flags.get("random_flip") and derive(seed, 3) < 2**63

    def __call__(self, image):
        image = image.resize(self.scaled, self.filter)
        image = ImageOps.mirror(image) if self.flipped else image
        return to_tensor(image.crop((self.left, self.top, self.left + self.size[0], self.top + self.size[1])))

    def time_ids(self):
        return [*self.original[::-1], self.top, self.left, *self.size[::-1]]


class Reference:
    """Trains `self.pipeline` in place. A subclass sets it, `groups`, and the `count` of samples."""

    def __init__(self, script, flags):
        self.flags = {"adam_weight_decay": 0.01, **SCRIPTS[script], **flags}
        self.square = (flags["resolution"],) * 2
        self.groups = []
        self.held_out = []
        # While a held-out image is measured, this is the share of the schedule at which its noise is.
        self.level = None

    def hold_out(self, items):
        """Returns those that are trained on."""
        order = shuffled(len(items), derive(self.flags["seed"], HELD_OUT_IMAGES, SUBSET))
        self.held_out = [items[i] for i in sorted(order[: int(len(items) * self.flags.get("validation_split", 0))])]
        return [item for item in items if item not in self.held_out]

    @torch.no_grad()
    def held_out_loss(self):
        losses = []
        for item, level in itertools.product(self.held_out, HELD_OUT_LEVELS):
            self.level = level
            losses.append(self.plain_loss(item, derive(self.flags["seed"], HELD_OUT_NOISE, len(losses))).item())
        self.level = None
        return sum(losses) / len(losses)

    def make_optimizer(self):
        flags = self.flags
        rate, decay, eps = flags["learning_rate"], flags["adam_weight_decay"], flags["adam_epsilon"]
        if flags.get("use_adafactor"):
            return Adafactor(self.groups, rate, weight_decay=decay, scale_parameter=False, relative_step=False)
        if flags.get("optimizer") == "prodigy":
            return prodigyopt.Prodigy(
                [group | {"lr": rate} for group in self.groups],
                beta3=flags.get("prodigy_beta3"),
                eps=eps,
                weight_decay=decay,
                use_bias_correction=flags.get("prodigy_use_bias_correction") != "False",
                safeguard_warmup=True,
            )
        return torch.optim.AdamW(self.groups, rate, eps=eps, weight_decay=decay)

    def train(self):
        """Returns the lists of loss and grad_norm by name."""
        flags = self.flags
        optimizer = self.make_optimizer()
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        seed, batch = flags["seed"], flags["train_batch_size"]
        metrics = {"loss": [], "grad_norm": []}
        for step in range(flags["max_train_steps"]):
            epoch, turn = divmod(step, math.ceil(self.count / batch))
            order = shuffled(self.count, derive(seed, SHUFFLES, epoch))
            self.text_learns = step < flags.get("stop_text_encoder_training", math.inf)
            draws = [(order[(turn * batch + i) % self.count], derive(seed, DRAWS, step, i)) for i in range(batch)]
            loss = sum(self.sample_loss(*draw) for draw in draws) / batch
            loss.backward()
            metrics["loss"].append(loss.item())
            metrics["grad_norm"].append(torch.nn.utils.clip_grad_norm_(parameters, flags["max_grad_norm"]).item())
            optimizer.step()
            optimizer.zero_grad()
            if self.held_out:
                metrics.setdefault("validation_loss", []).append(self.held_out_loss())
        return metrics

    def denoising_loss(self, pixels, caption, seed, mask=None, **conditions):
        vae, generator = self.pipeline.vae, torch.Generator().manual_seed(seed)
        with torch.no_grad():
            latents = vae.encode(2 * pixels - 1).latent_dist.sample(generator)
        clean = (latents - (vae.config.shift_factor or 0)) * vae.config.scaling_factor
        if is_flux(self.pipeline):
            tokens = torch.randn((1, clean[0, 0].numel() // 4, 4 * clean.shape[1]), generator=generator)
            noise = self.pipeline._unpack_latents(tokens, *clean.shape[2:], 1)
        else:
            noise = torch.randn(clean.shape, generator=generator)
        if offset := self.flags.get("noise_offset", 0.1 if self.flags.get("offset_noise") else 0):
            noise = noise + offset * torch.randn((1, clean.shape[1], 1, 1), generator=generator)
        if is_flux(self.pipeline):
            squares = self.flow_error(clean, noise, caption, generator)
        else:
            squares = self.unet_error(clean, noise, caption, generator, **conditions)
        if mask is not None:
            squares = squares * torch.nn.functional.interpolate(mask[:, :1], clean.shape[2:], mode="area")
        return squares.mean()

    def unet_error(self, clean, noise, caption, generator, time_ids, condition=None):
        pipeline, scheduler = self.pipeline, diffusers.DDPMScheduler.from_config(self.pipeline.scheduler.config)
        timestep = torch.randint(scheduler.config.num_train_timesteps, (1,), generator=generator)
        if self.level is not None:
            timestep = torch.tensor([round(self.level * scheduler.config.num_train_timesteps)])
        with torch.set_grad_enabled(self.text_learns):
            if self.flags.get("tokenizer_max_length", 77) > 77 or "clip_skip" in self.flags:
                states, pooled = encode_caption(clips(pipeline), caption, self.flags)
                text = (states, None, pooled)
            else:
                text = pipeline.encode_prompt(
                    caption, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=False
                )
        inputs = {
            "sample": scheduler.add_noise(clean, noise, timestep),
            "timestep": timestep,
            "encoder_hidden_states": text[0],
            "return_dict": False,
        }
        if is_sdxl(pipeline):
            inputs["added_cond_kwargs"] = {"text_embeds": text[2], "time_ids": torch.tensor([time_ids])}
        if condition is not None:
            down, mid = pipeline.controlnet(**inputs, controlnet_cond=condition)
            inputs |= {"down_block_additional_residuals": down, "mid_block_additional_residual": mid}
        velocity = scheduler.config.prediction_type == "v_prediction"
        target = scheduler.get_velocity(clean, noise, timestep) if velocity else noise
        snr, gamma = compute_snr(scheduler, timestep), self.flags.get("snr_gamma")
        return (pipeline.unet(**inputs)[0] - target) ** 2 * (snr.clamp_max(gamma) / (snr + velocity) if gamma else 1)

    def flow_error(self, clean, noise, caption, generator):
        pipeline, scheme = self.pipeline, self.flags.get("weighting_scheme", "none")
        place = compute_density_for_timestep_sampling(scheme, 1, 0.0, 1.0, 1.29, generator=generator)
        place = place if self.level is None else torch.tensor([self.level], dtype=torch.float64)
        level = (place * pipeline.scheduler.config.num_train_timesteps).long()
        sigma = pipeline.scheduler.sigmas[level]
        with torch.set_grad_enabled(self.text_learns):
            text, pooled, text_ids = pipeline.encode_prompt(
                caption, max_sequence_length=self.flags["max_sequence_length"]
            )
        height, width = clean.shape[2:]
        (tokens,) = pipeline.transformer(
            hidden_states=pipeline._pack_latents((1 - sigma) * clean + sigma * noise, *clean.shape),
            timestep=pipeline.scheduler.timesteps[level] / 1000,
            guidance=torch.tensor([self.flags.get("guidance_scale", 3.5)]),
            encoder_hidden_states=text,
            pooled_projections=pooled,
            txt_ids=text_ids,
            img_ids=pipeline._prepare_latent_image_ids(1, height // 2, width // 2, "cpu", torch.float32),
            return_dict=False,
        )
        error = pipeline._unpack_latents(tokens, height, width, 1) - (noise - clean)
        return error**2 * compute_loss_weighting_for_sd3(scheme, sigma)


def freeze(pipeline):
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            part.requires_grad_(False)


class ControlNetReference(Reference):
    """For the UNet families; reference_trainer.py has FLUX's. `bucket` is as in DreamBoothReference."""

    def __init__(self, script, flags, bucket=None):
        super().__init__(script, flags)
        self.size = bucket or self.square
        base = flags["pretrained_model_name_or_path"]
        controlnet = diffusers.ControlNetModel.from_unet(diffusers.UNet2DConditionModel.from_pretrained(base / "unet"))
        for name, layer in controlnet.controlnet_cond_embedding.named_modules(prefix="controlnet_cond_embedding"):
            if isinstance(layer, torch.nn.Conv2d) and layer.weight.any():
                bound = layer.weight[0].numel() ** -0.5
                for part, value in layer.named_parameters(prefix=name):
                    value.data.uniform_(
                        -bound, bound, generator=generator_for(derive(flags["seed"], INITIAL_WEIGHTS), part)
                    )
        self.pipeline = open_pipeline(base, flags, controlnet=controlnet)
        freeze(self.pipeline)
        self.groups = [{"params": list(controlnet.requires_grad_().parameters())}]
        self.rows = self.hold_out(read_rows(flags["jsonl_for_train"]))
        self.count = len(self.rows)

    def sample_loss(self, sample, seed):
        row = self.rows[sample]
        captions = row["text"] if isinstance(row["text"], list) else [row["text"]]
        caption = drawn_caption(captions[derive(seed, 0) % len(captions)], self.flags, seed, dropout_draw=[1])
        return self.plain_loss(row | {"text": caption}, seed)

    def plain_loss(self, row, seed):
        flags = self.flags
        images = [Image.open(flags["jsonl_for_train"].parent / row[name]) for name in ("image", "conditioning_image")]
        pixels, condition = (Crop(image.size, self.size, flags)(image) for image in images)
        corner = flags.get("crops_coords_top_left_h", 0), flags.get("crops_coords_top_left_w", 0)
        time_ids = [*self.size[::-1], *corner, *self.size[::-1]]
        return self.denoising_loss(pixels, row["text"], seed, time_ids=time_ids, condition=condition)


class GrownTable(torch.nn.Module):
    """An embedding table whose new rows are a parameter of their own."""

    def __init__(self, known, rows):
        super().__init__()
        self.known, self.rows = known, torch.nn.Parameter(rows)

    @property
    def weight(self):
        return torch.cat([self.known.weight, self.rows])

    def forward(self, ids):
        return self.weight[ids]


class DreamBoothReference(Reference):
    """`bucket` is the size of the subject's images, if they are not cropped to squares."""

    def __init__(self, script, flags, bucket=None):
        super().__init__(script, flags)
        flags = self.flags
        self.size = bucket or self.square
        self.pipeline = pipeline = open_pipeline(flags["pretrained_model_name_or_path"], flags)
        freeze(pipeline)
        denoiser, targets = (pipeline.transformer, FLUX_TARGETS) if is_flux(pipeline) else (pipeline.unet, UNET_TARGETS)
        self.groups.append({"params": self.adapt(denoiser, 0, flags.get("lora_layers", ",".join(targets)).split(","))})
        decay = {"weight_decay": flags.get("adam_weight_decay_text_encoder", flags["adam_weight_decay"])}
        for number, (clip, tokenizer) in enumerate(clips(pipeline), 1):
            if flags.get("train_text_encoder"):
                rate = flags.get("text_encoder_lr", flags["learning_rate"])
                self.groups.append({"params": self.adapt(clip, number, CLIP_TARGETS), "lr": rate, **decay})
            if "placeholder_token" in flags:
                self.groups.append({"params": self.add_tokens(clip, tokenizer), "lr": flags["embedding_lr"], **decay})
        self.instances = self.hold_out(sorted(flags["instance_data_dir"].glob("*.png")))
        self.priors = sorted(flags["class_data_dir"].iterdir()) if flags.get("with_prior_preservation") else []
        self.count = max(len(self.instances) * flags.get("repeats", 1), len(self.priors))

    def adapt(self, model, number, targets):
        """Returns the parameters to train."""
        flags = self.flags
        if "rank" not in flags:
            return list(model.requires_grad_().parameters())
        rank, alpha = flags["rank"], flags.get("lora_alpha", flags["rank"])
        model.add_adapter(
            peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets, use_dora=flags.get("use_dora", False))
        )
        for name, layer in model.named_modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                path = "text_model." + name.removeprefix("text_model.") if number else name
                generator = generator_for(derive(flags["seed"], INITIAL_WEIGHTS, number), path)
                layer.lora_A["default"].weight.data.normal_(0, 1 / rank, generator=generator)
        return [parameter for parameter in model.parameters() if parameter.requires_grad]

    def add_tokens(self, clip, tokenizer):
        known = clip.get_input_embeddings()
        words = tokenizer(self.flags["initializer_token"], add_special_tokens=False).input_ids
        tokenizer.add_tokens(self.flags["placeholder_token"])
        table = GrownTable(known, torch.stack([known.weight.detach()[ids].mean(0) for ids in words]))
        clip.set_input_embeddings(table)
        return [table.rows]

    def image_loss(self, file: Path, caption, size, flags, seed):
        image = Image.open(file)
        crop, mask = Crop(image.size, size, flags, seed), None
        if flags.get("alpha_mask"):
            mask = crop(image.getchannel("A"))
        elif flags.get("masked_loss"):
            mask = crop(Image.open(flags["conditioning_data_dir"] / file.name))
        return self.denoising_loss(crop(blended(image)), caption, seed, mask, time_ids=crop.time_ids())

    def caption_of(self, file):
        flags = self.flags
        return file.with_suffix(".txt").read_text() if flags.get("external_captions") else flags["instance_prompt"]

    def plain_loss(self, file, seed):
        flags = self.flags | {"center_crop": True, "random_flip": False}
        return self.image_loss(file, self.caption_of(file), self.size, flags, seed)

    def sample_loss(self, sample, seed):
        flags = self.flags
        file = self.instances[sample // flags.get("repeats", 1) % len(self.instances)]
        caption = drawn_caption(self.caption_of(file), flags, seed, dropout_draw=[6, 0])
        loss = self.image_loss(file, caption, self.size, flags, seed)
        if not self.priors:
            return loss
        # A class image is neither mirrored nor masked.
        plain = {name: flags.get(name) for name in ("image_interpolation_mode", "center_crop")}
        file, seed = self.priors[sample % len(self.priors)], derive(seed, CLASS_IMAGE_OF_A_SAMPLE)
        prior = self.image_loss(file, flags["class_prompt"], self.square, plain, seed)
        return loss + flags.get("prior_loss_weight", 1) * prior
