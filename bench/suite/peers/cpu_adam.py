"""DeepSpeed's host update of bf16 weights, from an fp32 gradient that is in host memory already."""

import json
import sys
import time

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam  # type: ignore[import-not-found]

FACTOR = 0.999


def main() -> None:
    count = int(sys.argv[1]) * 1_000_000
    master = torch.nn.Parameter(torch.randn(count))
    gradient = master.grad = torch.randn(count)
    weight = master.detach().bfloat16()
    optimizer = DeepSpeedCPUAdam([master], lr=1e-5, weight_decay=0.01)

    def three_passes() -> None:
        gradient.mul_(FACTOR)
        optimizer.step()
        weight.copy_(master.detach())

    def fused_pass() -> None:
        pieces = (count, lambda _, start, size: weight[start : start + size], lambda *_: None)
        optimizer.step(grad_scale=FACTOR, bf16_copy=pieces)

    ways = {"DeepSpeed's three passes": three_passes}
    if optimizer.copy_supported():
        ways["DeepSpeed's fused pass"] = fused_pass
    while True:
        seconds = {}
        for name, way in ways.items():
            time.sleep(0.03)
            start = time.perf_counter()
            way()
            seconds[name] = time.perf_counter() - start
        print(json.dumps(seconds), flush=True)


if __name__ == "__main__":
    main()
