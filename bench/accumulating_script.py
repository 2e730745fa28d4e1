"""An ordinary accelerate loop of five steps, whose last two leave a layer unused. The row `meetings` runs it."""

import accelerate
import torch

accelerator = accelerate.Accelerator()
layers = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(3)))
model, optimizer = accelerator.prepare(layers, torch.optim.AdamW(layers.parameters()))
for step in range(5):
    for _ in range(accelerator.gradient_accumulation_steps):
        with accelerator.accumulate(model):
            batch = torch.randn(4, 16, device=accelerator.device)
            accelerator.backward((model if step < 3 else layers[:2])(batch).square().mean())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
