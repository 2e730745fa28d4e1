"""Drives dt_runtime.Engine without the launcher, beside plain torch."""

import sys
import threading
import time
from pathlib import Path

import dt_runtime as dt
import pytest
import torch

assert torch._C._get_privateuse1_backend_name() == "privateuseone", "importing dt registered a device"
assert "accelerate" not in sys.modules
folder = Path(sys.argv[1])


def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 2))


plain, x = build(), torch.randn(5, 8)
reference = torch.optim.AdamW(
    [{"params": plain[0].parameters()}, {"params": plain[1:].parameters(), "lr": 0.1}], eps=1e-2
)
dt.Weights(plain.state_dict()).save(folder / "start.safetensors", metadata={"note": "é"})
start = dt.Weights.open(folder / "start.safetensors")
assert start.metadata == {"note": "é"}
start["0.bias"].zero_()  # A copy, which may be written to.

with pytest.raises(dt.InputError, match="zero_stage"):
    dt.Config(zero_stage=7)
with pytest.raises(dt.InputError, match="8bit_sr"):
    dt.AdamW(state="4bit")

with dt.Engine(dt.Config(device="sim", device_memory="64MiB")) as engine:
    assert (engine.config.device_memory, engine.config.offload_param_device) == (64 << 20, "cpu")
    with dt.BuildEmpty():
        model = build()
    groups = [dt.ParameterGroup(part.parameters(), dt.AdamW(eps=1e-2)) for part in (model[0], model[1:])]
    optimizer = engine.prepare([dt.TrainedModel(model, weights=start)], groups)
    options = optimizer.options(1)
    options.lr = 0.1
    optimizer.set_options(options, 1)

    def step():
        engine.backward(model(x.to(engine.device)).square().mean())
        return optimizer.step()

    for _ in range(3):
        reference.zero_grad()
        plain(x).square().mean().backward()
        norm = torch.nn.utils.get_total_norm([p.grad for p in plain.parameters()])
        reference.step()
        assert step().grad_norm == pytest.approx(norm.item(), rel=1e-5)
    dt.save_checkpoint(engine, folder / "checkpoint", shared={"step": b"\xff3"}).wait()
    step()
    checkpoint = dt.Checkpoint.open(folder / "checkpoint", engine)
    checkpoint.restore(engine)
    assert checkpoint.shared == {"step": b"\xff3"}
    torch.testing.assert_close(dict(engine.weights(model)), dict(plain.state_dict()))
    with dt.ResidentGuard(model[0].weight):
        assert model[0].weight.data_ptr() != 0

    # A Python hook runs on the device's backward thread, so it would wait for ever if backward kept the GIL.
    def hook(_gradient):
        time.sleep(0.01)
        raise KeyError(threading.current_thread().name)

    result = model(x.to(engine.device))
    result.register_hook(hook)
    with pytest.raises(KeyError, match="Dummy"):
        engine.backward(result.sum())
    with pytest.raises(torch.OutOfMemoryError):
        engine.manage({"large": torch.zeros(1 << 25)})

with pytest.raises(dt.InputError, match="closed"):
    engine.barrier()
with pytest.raises(dt.InputError, match="engine is gone"):
    optimizer.options()
