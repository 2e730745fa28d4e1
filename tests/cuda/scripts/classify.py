"""An ordinary script for accelerate. Its first rank prints what LibTorch's allocator did, as JSON."""

import json
import os
import sys

import torch
from accelerate import Accelerator

if "--own_allocator" in sys.argv:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "max_split_size_mb:64"
if "--second_card" in sys.argv:
    torch.cuda.set_device(1)
torch.backends.cudnn.benchmark = "--benchmark" in sys.argv

accelerator = Accelerator()
layers = [torch.nn.Conv2d(3, 64, 3), torch.nn.BatchNorm2d(64), torch.nn.Flatten(2), torch.nn.Linear(36, 64)]
model = torch.nn.Sequential(*layers, torch.nn.TransformerEncoderLayer(64, 2, 128, batch_first=True))
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(torch.randn(16, 3, 8, 8), batch_size=4, pin_memory=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for batch in loader:
    loss = model(batch).float().square().mean()
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.gather(loss.detach()).mean().item()
accelerator.save_state(sys.argv[1])
accelerator.load_state(sys.argv[1])

segments = torch.cuda.memory_snapshot()
taken = []
try:
    while True:
        taken.append(torch.empty(40 << 20, dtype=torch.uint8, device=accelerator.device))
except torch.OutOfMemoryError:
    facts = {
        "device": str(batch.device),
        "expandable": sorted({segment["is_expandable"] for segment in segments}),
        "most_reserved": torch.cuda.memory_reserved(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    accelerator.print(json.dumps(facts))
