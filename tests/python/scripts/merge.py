"""Merges two frozen LoRAs in a 16-bit SDXL UNet, by training small fp32 vectors that scale them."""

import functools

import numpy as np
import torch
from common import TYPES, Record, drawn, numbers, start
from diffusers import DDPMScheduler, StableDiffusionXLPipeline
from safetensors.torch import save_file

STEPS = 3


class Merged(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.updates = torch.nn.Parameter(0.1 * torch.randn(2, *base.weight.shape), requires_grad=False)
        self.scales = torch.nn.Parameter(torch.ones(2, 1, base.in_features))

    def forward(self, x):
        update = (self.updates * self.scales).sum(0)
        return self.base(x) + torch.nn.functional.linear(x.float(), update).to(x.dtype)


args, accelerator = start()
dtype, device = TYPES[args.mixed_precision], accelerator.device
pipeline = StableDiffusionXLPipeline.from_pretrained(args.model, dtype=dtype)
schedule = DDPMScheduler.from_config(pipeline.scheduler.config)
unet = pipeline.unet.requires_grad_(False)
torch.manual_seed(0)
for attention in [module for name, module in unet.named_modules() if name.endswith("attn2")]:
    attention.to_q, attention.to_v = Merged(attention.to_q), Merged(attention.to_v)
pipeline.to(device)
frozen_bytes = sum(p.nbytes for p in unet.parameters() if not p.requires_grad)
unet.enable_gradient_checkpointing(
    lambda module, *inputs: torch.utils.checkpoint.checkpoint(module.__call__, *inputs, use_reentrant=True)
)

with torch.no_grad():
    context, _, pooled, _ = pipeline.encode_prompt("a dog", do_classifier_free_guidance=False)
scales = {name: p for name, p in unet.named_parameters() if p.requires_grad}
optimizer = torch.optim.Adam(scales.values(), lr=1e-2, eps=1e-4)
unet, optimizer, loader = accelerator.prepare(unet, optimizer, numbers(accelerator, STEPS))
record = Record(accelerator, args.output_dir)

for batch in loader:
    with accelerator.accumulate(unet):
        noise, times = drawn(batch, 4, 8, 8, salt=1), batch * 79 % 1000
        noisy = schedule.add_noise(drawn(batch, 4, 8, 8), noise, times).to(dtype).requires_grad_()
        each = functools.partial(torch.repeat_interleave, repeats=len(batch), dim=0)
        added = {"text_embeds": each(pooled), "time_ids": each(torch.tensor([[64, 64, 0, 0, 64, 64]], device=device))}
        prediction = unet(noisy, times, each(context), added_cond_kwargs=added).sample
        overlap = torch.stack([(p[0] * p[1]).abs().mean() for p in scales.values()]).mean()
        loss = (prediction.float() - noise).square().mean() + 0.01 * overlap
        accelerator.backward(loss)
        norm = accelerator.clip_grad_norm_(scales.values(), 1.0) if accelerator.sync_gradients else None
        optimizer.step()
        optimizer.zero_grad()
    record.add(loss, norm)

accelerator.wait_for_everyone()
if accelerator.is_main_process:
    with accelerator.autocast():
        pictures = pipeline("a dog", num_inference_steps=2, generator=torch.Generator().manual_seed(3)).images
    np.save(args.output_dir / "picture.npy", np.asarray(pictures[0]))
    state = accelerator.get_state_dict(unet)
    save_file({name: state[name] for name in scales}, args.output_dir / "trained.safetensors")
record.close(frozen_bytes=frozen_bytes)
