"""Trains with 8-bit state on the host and then on the GPU, and prints whether the weights are the same."""

import dt_runtime as dt
import torch


def train(state, offload):
    torch.manual_seed(0)
    model, slopes = torch.nn.Linear(300, 7, bias=False), torch.randn(3, 7, 300)
    start = model.weight.detach().bfloat16()
    config = dt.Config(
        device="sim", mixed_precision="bf16", offload_optimizer_device=offload, offload_param_device="none"
    )
    with dt.Engine(config) as engine:
        assert engine.device.type == "cuda"
        optimizer = engine.prepare(model, dt.AdamW(lr=0.01, state=state))
        for slope in slopes:
            engine.backward((model.weight * slope.to(engine.device)).sum())
            optimizer.step()
        return model.weight.detach().cpu() - start


for state in ("8bit", "8bit_sr"):
    on_host, on_gpu = train(state, "cpu"), train(state, "none")
    print(state, bool(on_host.any()), on_host.equal(on_gpu))
