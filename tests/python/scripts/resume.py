"""Trains with accelerate for four steps, of which it may load or save the first two.

usage: resume.py save|load FOLDER OUTPUT
"""

import sys

import accelerate
import torch

action, folder, output = sys.argv[1:]
accelerator = accelerate.Accelerator()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))
optimizers = torch.optim.AdamW(model[0].parameters(), lr=0.05), torch.optim.SGD(model[2].parameters(), 0.1, 0.9)
model, *optimizers = accelerator.prepare(model, *optimizers)
if action == "load":
    accelerator.load_state(folder)
for step in range(2 if action == "load" else 0, 4):
    if action == "save" and step == 2:
        accelerator.save_state(folder)
    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(step)).chunk(accelerator.num_processes)
    accelerator.backward(model(x[accelerator.process_index].to(accelerator.device)).square().mean())
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
accelerator.save(torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()]), output)
