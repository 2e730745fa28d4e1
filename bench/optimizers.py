"""The host memory of a plain loop with one optimizer, as the kernel counts it. dt_launch runs it.

usage: optimizers.py NAME MILLIONS
"""

import ctypes
import re
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist

WIDTH = 512
OPTIMIZERS: dict[str, Callable[[Iterable[torch.Tensor]], torch.optim.Optimizer]] = {
    "AdamW": torch.optim.AdamW,
    "SGD": lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
    "Adafactor": torch.optim.Adafactor,
    "Muon": lambda parameters: torch.optim.Muon(parameters, ns_steps=1),
    "Prodigy": lambda parameters: import_module("prodigyopt").Prodigy(parameters),
    "AdamWScheduleFree": lambda parameters: import_module("schedulefree").AdamWScheduleFree(parameters),
    "Lion": lambda parameters: import_module("lion_pytorch").Lion(parameters),
}


def host_bytes() -> int:
    """Over all ranks. A page that they share counts once."""
    ctypes.CDLL(None).malloc_trim(0)
    sizes = re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", Path("/proc/self/smaps_rollup").read_text())
    total = torch.tensor(1024 * sum(map(int, sizes)))
    dist.all_reduce(total)
    return int(total)


def train(name: str, layers: int) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers))).cuda()
    optimizer = OPTIMIZERS[name](model.parameters())
    getattr(optimizer, "train", lambda: None)()
    for _ in range(2):
        model(torch.ones(1, WIDTH, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def main() -> None:
    name, layers = sys.argv[1], int(float(sys.argv[2]) * 1e6) // WIDTH**2
    dist.init_process_group()
    kept = [train(name, 4)]  # This loads the libraries and sizes dt's buffers, which do not grow with the model.
    before = host_bytes()
    kept.append(train(name, layers))
    grown = host_bytes() - before
    if dist.get_rank() == 0:
        print(grown / (layers * WIDTH**2))


if __name__ == "__main__":
    main()
