"""Remakes the demo's tiny FLUX model from the filled shapes that the demo draws.

    build/bin/dt_launch train_controlnet --max_train_steps 0 --output_dir build/shapes
    .venv/bin/python examples/train_controlnet/demo/make_base.py build/shapes/demo/data

The text encoders stay random. The VAE learns filled shapes and outlines; the transformer never sees an outline.
"""

# To a type checker, diffusers' classes are its placeholders for a missing torch, which have no members.
# mypy: disable-error-code="arg-type, attr-defined, no-any-return, no-untyped-call"

import argparse
import json
import shutil
import string
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel
from torch.nn.functional import mse_loss
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer, T5Config, T5EncoderModel, T5Tokenizer

TEXT_TOKENS = 4  # The demo's --max_sequence_length.
TEXT_WIDTH = 32
LATENT_CHANNELS = 4
SHIFT = 4.0  # So small an image is plain to see through mild noise, so most of the steps go to strong noise.


def untrained_pipeline(captions: list[str]) -> FluxPipeline:
    letters = sorted(ByteLevel.alphabet())
    clip_tokens = [*letters, *(letter + "</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    clip_end = len(clip_tokens) - 1
    words = sorted({"▁" + word for caption in captions for word in caption.split()})
    t5_pieces = [(piece, -1.0) for piece in ["<pad>", "</s>", "<unk>", "▁", *words, *string.ascii_letters]]
    return FluxPipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(shift=SHIFT),
        tokenizer=CLIPTokenizer(
            vocab={token: i for i, token in enumerate(clip_tokens)}, merges=[], model_max_length=77
        ),
        tokenizer_2=T5Tokenizer(vocab=t5_pieces, extra_ids=0, model_max_length=512),
        text_encoder=CLIPTextModel(
            CLIPTextConfig(
                vocab_size=len(clip_tokens),
                hidden_size=TEXT_WIDTH,
                intermediate_size=TEXT_WIDTH,
                num_hidden_layers=1,
                num_attention_heads=2,
                bos_token_id=clip_end - 1,
                eos_token_id=clip_end,
                pad_token_id=clip_end,
            )
        ).eval(),
        text_encoder_2=T5EncoderModel(
            T5Config(
                vocab_size=len(t5_pieces),
                d_model=TEXT_WIDTH,
                d_kv=16,
                d_ff=TEXT_WIDTH,
                num_layers=1,
                num_heads=2,
                feed_forward_proj="gated-gelu",
            )
        ).eval(),
        vae=AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2,
            up_block_types=("UpDecoderBlock2D",) * 2,
            block_out_channels=(16, 16),
            latent_channels=LATENT_CHANNELS,
            norm_num_groups=2,
            use_quant_conv=False,
            use_post_quant_conv=False,
            mid_block_add_attention=False,
        ),
        transformer=FluxTransformer2DModel(
            in_channels=4 * LATENT_CHANNELS,
            num_layers=2,
            num_single_layers=2,
            num_attention_heads=4,
            attention_head_dim=24,
            axes_dims_rope=(2, 10, 12),
            joint_attention_dim=TEXT_WIDTH,
            pooled_projection_dim=TEXT_WIDTH,
        ),
    )


def fit(model: torch.nn.Module, loss_of_a_batch: Callable[[], torch.Tensor], steps: int, peak_lr: float) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), peak_lr, betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = peak_lr * min((step + 1) / 30, 1, 2 * (1 - step / steps))
        loss = loss_of_a_batch()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % 100 == 0:
            print(f"{type(model).__name__}: step {step + 1} of {steps}, loss {loss.item():.4f}", flush=True)


def fit_vae(vae: AutoencoderKL, filled: torch.Tensor, outlines: torch.Tensor, steps: int) -> None:
    def loss_of_a_batch() -> torch.Tensor:
        chosen = torch.randint(len(filled), (8,))
        pixels = torch.cat([filled[chosen[:6]], outlines[chosen[6:]]])
        posterior = vae.encode(pixels).latent_dist
        narrowness = (posterior.logvar + 8).square().mean()
        return mse_loss(vae.decode(posterior.sample()).sample, pixels) + 1e-3 * narrowness

    fit(vae, loss_of_a_batch, steps, 4e-3)
    with torch.no_grad():
        # One shift serves all channels, so each channel's mean moves into the biases on either side of the latent.
        latents = vae.encode(filled[:128]).latent_dist.mean
        means = latents.mean((0, 2, 3))
        vae.encoder.conv_out.bias[:LATENT_CHANNELS] -= means
        vae.decoder.conv_in.bias += vae.decoder.conv_in.weight.sum((2, 3)) @ means
        vae.register_to_config(
            shift_factor=0.0, scaling_factor=round(1 / (latents - means[:, None, None]).std().item(), 4)
        )
    fit(vae, loss_of_a_batch, steps // 4, 1e-3)  # Mends the borders, where padding stood for the old zero.


def fit_transformer(pipeline: FluxPipeline, filled: torch.Tensor, captions: list[str], steps: int) -> None:
    distinct = sorted(set(captions))
    caption_of = torch.tensor([distinct.index(caption) for caption in captions])
    with torch.no_grad():
        # A random CLIP gives all captions nearly one vector. Its last norm is set to bring out the differences.
        pooled = pipeline.encode_prompt(distinct, max_sequence_length=TEXT_TOKENS)[1]
        spread = pooled.std(0).mean()
        norm = pipeline.text_encoder.final_layer_norm
        norm.weight /= spread
        norm.bias -= pooled.mean(0) / spread
        text, pooled, text_ids = pipeline.encode_prompt(distinct, max_sequence_length=TEXT_TOKENS)
        latents = torch.cat([pipeline.vae.encode(part).latent_dist.mean for part in filled.split(64)])
        count, channels, height, width = latents.shape
        tokens = pipeline._pack_latents(latents * pipeline.vae.config.scaling_factor, count, channels, height, width)
        image_ids = pipeline._prepare_latent_image_ids(1, height // 2, width // 2, "cpu", torch.float32)

    def loss_of_a_batch() -> torch.Tensor:
        chosen = torch.randint(count, (16,))
        clean = tokens[chosen]
        noise = torch.randn_like(clean)
        sigma = torch.rand(len(chosen))
        sigma = SHIFT * sigma / (1 + (SHIFT - 1) * sigma)
        velocity = pipeline.transformer(
            hidden_states=torch.lerp(clean, noise, sigma[:, None, None]),
            timestep=sigma,
            encoder_hidden_states=text[caption_of[chosen]],
            pooled_projections=pooled[caption_of[chosen]],
            txt_ids=text_ids,
            img_ids=image_ids,
        ).sample
        return mse_loss(velocity, noise - clean)

    fit(pipeline.transformer, loss_of_a_batch, steps, 2e-3)


def read_images(paths: list[Path]) -> torch.Tensor:
    pixels = np.stack([np.asarray(Image.open(path)) for path in paths])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder demo/data of a demo run")
    data = parser.parse_args().data
    rows = [json.loads(line) for line in (data / "metadata.jsonl").read_text().splitlines()]
    captions = [row["text"] for row in rows]
    filled = read_images([data / row["image"] for row in rows])
    outlines = read_images([data / row["conditioning_image"] for row in rows])

    torch.manual_seed(0)
    pipeline = untrained_pipeline(captions)
    fit_vae(pipeline.vae, filled, outlines, steps=800)
    fit_transformer(pipeline, filled, captions, steps=1500)

    base = Path(__file__).with_name("base")
    shutil.rmtree(base, ignore_errors=True)
    pipeline.transformer.half()  # Halves what is shipped. It is read back as whatever type the run computes in.
    pipeline.save_pretrained(base)


if __name__ == "__main__":
    main()
