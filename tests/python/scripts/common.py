"""What the test scripts share. They are written for accelerate, and know nothing of dt."""

import argparse
import gc
import json
from pathlib import Path

import torch
from accelerate import Accelerator

GLOBAL_BATCH = 4
ACCUMULATION = 2
TYPES = {"no": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def start(**extra):
    # Each full collection would walk through all the libraries. For that, Triton lists harmless leaks at exit.
    gc.freeze()
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--mixed_precision", default="no")
    for name, default in extra.items():
        parser.add_argument(f"--{name}", default=default)
    args = parser.parse_args()
    accelerator = Accelerator(
        mixed_precision=args.mixed_precision,
        gradient_accumulation_steps=ACCUMULATION,
        log_with="tensorboard",
        project_dir=args.output_dir,
    )
    accelerator.init_trackers("logs")
    torch.manual_seed(0)
    return args, accelerator


def numbers(accelerator, steps):
    """Batches of samples' numbers, so that any count of ranks sees the same samples in each step."""
    size = GLOBAL_BATCH // ACCUMULATION // accelerator.num_processes
    return torch.utils.data.DataLoader(range(GLOBAL_BATCH * steps), batch_size=size)


def drawn(batch, *shape, salt=0):
    """Normal values that depend on each sample's number alone."""
    rows = [torch.randn(shape, generator=torch.Generator().manual_seed(10 * n + salt)) for n in batch.tolist()]
    return torch.stack(rows).to(batch.device)


class Record:
    def __init__(self, accelerator, folder):
        self.accelerator, self.file = accelerator, folder / "record.json"
        self.steps, self.loss = [], 0.0

    def add(self, loss, norm):
        self.loss += self.accelerator.gather(loss.detach()).mean().item() / ACCUMULATION
        if self.accelerator.sync_gradients:
            self.accelerator.log({"loss": self.loss}, step=len(self.steps))
            self.steps.append({"loss": self.loss, "norm": float(norm)})
            self.loss = 0.0

    def close(self, **more):
        if self.accelerator.is_main_process:
            self.file.write_text(json.dumps({"steps": self.steps, **more}))
        self.accelerator.end_training()
