"""Trains a LoRA for the transformer of any diffusers pipeline that uses flow matching, on images or short GIFs.

It is an ordinary accelerate script, and knows no model. The pipeline itself calls the transformer, for one step of
sampling, and a scheduler of the script's own picks that step's noise and keeps the prediction.
"""

import argparse
import inspect
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import DiffusionPipeline, FlowMatchEulerDiscreteScheduler
from diffusers.image_processor import VaeImageProcessor
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image, ImageOps, ImageSequence

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True, help="a pipeline's folder, or its name on the Hub")
parser.add_argument("--images", type=Path, required=True, help="a folder of images")
parser.add_argument("--prompt", required=True)
parser.add_argument("--output", type=Path, required=True)
for flag, default in {"height": 1024, "width": 1024, "frames": 1, "rank": 16, "steps": 500, "lr": 1e-4}.items():
    parser.add_argument(f"--{flag}", type=type(default), default=default)
args = parser.parse_args()
accelerator = Accelerator()
set_seed(0, device_specific=True)


class OneStep(FlowMatchEulerDiscreteScheduler):
    sigma = 1.0

    def set_timesteps(
        self, num_inference_steps: object = None, device: Any = None, sigmas: object = None, **_: Any
    ) -> None:
        self.timesteps = torch.tensor([1000 * self.sigma], device=device)

    def step(self, velocity: torch.Tensor, _timestep: object, sample: torch.Tensor, **_: Any) -> tuple[torch.Tensor]:
        self.velocity, self.sample = velocity, torch.zeros_like(sample, dtype=torch.float32, requires_grad=True)
        return (self.sample,)


dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision, torch.float32)
pipe = DiffusionPipeline.from_pretrained(args.model, torch_dtype={"default": dtype, "vae": torch.float32})
if "FlowMatch" not in type(pipe.scheduler).__name__ and not pipe.scheduler.config.get("use_flow_sigmas"):
    raise SystemExit(f"{args.model} does not use flow matching.")
pipe.scheduler = scheduler = OneStep()  # type: ignore[no-untyped-call]
pipe.set_progress_bar_config(disable=True)
models: dict[str, Any] = {
    name: part.requires_grad_(False) for name, part in pipe.components.items() if isinstance(part, torch.nn.Module)
}
pipe.to(accelerator.device)  # Under dt_launch this copies nothing, however large the models are.
sample = inspect.unwrap(type(pipe).__call__)  # This is the pipeline without its torch.no_grad().
options = {
    "prompt": args.prompt,
    "height": args.height,
    "width": args.width,
    "guidance_scale": 1.0,
    "num_inference_steps": 1,
    "generator": torch.Generator(),
}
options |= {"num_frames": args.frames} if "num_frames" in inspect.signature(sample).parameters else {}

# One run of the pipeline gives the encoded prompt, and shows how it turns the transformer's latents into the VAE's.
seen: dict[str, Any] = {}
encode_prompt, prepare_latents = pipe.encode_prompt, pipe.prepare_latents
pipe.encode_prompt = lambda *a, **k: (
    seen["prompt"] if "prompt" in seen else seen.setdefault("prompt", encode_prompt(*a, **k))
)
pipe.prepare_latents = lambda *a, **k: seen.setdefault("prepared", prepare_latents(*a, **k))
pipe.vae.decode = lambda z, *_, **__: [torch.zeros(1, 3, *seen.setdefault("origin", z).shape[2:])]
sample(pipe, **options, output_type="pt")
origin, zeros = seen["origin"], scheduler.sample


def encode(file: Path) -> torch.Tensor:
    """That map only shifts, scales and reorders, so its transpose undoes it but for the square of each scale."""
    frames = ImageSequence.all_frames(
        ImageOps.exif_transpose(Image.open(file)) if args.frames == 1 else Image.open(file)
    )
    fitted = [
        ImageOps.fit(frames[index % len(frames)].convert("RGB"), (args.width, args.height))
        for index in range(args.frames)
    ]
    pixels = VaeImageProcessor(do_resize=False).preprocess(fitted).to(accelerator.device)
    z = pipe.vae.encode(pixels.transpose(0, 1)[None] if origin.dim() == 5 else pixels).latent_dist.mode()
    scale, scaled = (
        torch.autograd.grad(origin, zeros, each, retain_graph=True)[0] for each in (torch.ones_like(z), z - origin)
    )
    return torch.div(scaled, scale**2).cpu()


latents = [
    encode(file) for file in sorted(args.images.iterdir()) if file.suffix.lower() in Image.registered_extensions()
]
if not latents:
    raise SystemExit(f"{args.images} has no images.")
transformer = models["transformer"]
pipe.register_modules(**{name: None for name in models if name.startswith("text_encoder")})
del models

targets = ["to_q", "to_k", "to_v", "to_out.0", "to_qkv_mlp_proj"]
transformer.add_adapter(LoraConfig(r=args.rank, lora_alpha=args.rank, target_modules=targets))
transformer.enable_gradient_checkpointing()
trained = [parameter for parameter in transformer.parameters() if parameter.requires_grad]
for parameter in trained:
    parameter.data = parameter.data.float()
pipe.transformer, optimizer = accelerator.prepare(transformer, torch.optim.AdamW(trained, args.lr))

for step in range(1, args.steps + 1):
    clean = latents[int(torch.randint(len(latents), ()))]
    noise, scheduler.sigma = torch.randn_like(clean), float(torch.randn(()).sigmoid())
    noisy, prepared = clean.lerp(noise, scheduler.sigma).to(accelerator.device), seen["prepared"]
    seen["prepared"] = (noisy.to(prepared[0]), *prepared[1:]) if isinstance(prepared, tuple) else noisy.to(prepared)
    sample(pipe, **options, output_type="latent")
    loss = torch.nn.functional.mse_loss(scheduler.velocity.float(), (noise - clean).to(accelerator.device))
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step}: loss {loss.item():.6f}")

if accelerator.is_main_process:
    type(pipe).save_lora_weights(args.output, transformer_lora_layers=get_peft_model_state_dict(transformer))
