"""Plans for training the whole of FLUX on one GPU: how busy the GPU is, and how little of the host will do."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pipelines
from runs import GIB, Flags, arguments_of, dreambooth, write_data

from suite.figures import BenchError, Figure
from suite.setting import NO_CARD, Setting, output_of, program

IN_BACKWARD: Flags = {"update_in_backward": True, "max_grad_norm": 0}


def plan_full_flux(setting: Setting, resolution: int, more: Flags) -> dict[str, Any]:
    model = pipelines.write_configs(pipelines.flux(), setting.scratch / "configs")
    flags = dreambooth(model, write_data(setting.scratch / "pairs"), "bf16", resolution)
    words = arguments_of(flags | {"device": "sim", "dry_run": True} | more, setting.scratch / "plan")
    output_of([program("dt_launch"), *words], NO_CARD)
    return dict(json.loads((setting.scratch / "plan/plan.json").read_text()))


def updating_seconds(trace: Path) -> dict[str, float]:
    """How long each lane works for the update in the trace's last step."""
    spans = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    start, end = sorted(span["ts"] + span["dur"] for span in spans if span["name"] == "the gradient norm")[-2:]
    lanes = dict.fromkeys(("host worker", "upload", "download", "compute"), 0.0)
    for span in spans:
        if span["name"].startswith("update ") and start <= span["ts"] < end:
            lanes[span["cat"]] += span["dur"] / 1e6
    return lanes


def busy_share(setting: Setting) -> Iterator[Figure]:
    """The modelled part of a full FLUX fine-tune's step in which an RTX 4090 runs forward and backward"""
    trace = setting.scratch / "trace.json"
    run: Flags = {"card": "rtx-4090", "host_memory": "128GiB", "optimizer_state": "8bit_sr", "trace": trace}
    variants: dict[str, Flags] = {"host alone": {"device_update_share": 0}, "clipped": {}, "in backward": IN_BACKWARD}
    arithmetic = float("inf")
    for name, more in variants.items():
        plan = plan_full_flux(setting, 1024, run | more | {"validation_prompt": None})
        updating = updating_seconds(trace)
        # Neither the update's kernels nor more recomputation than an earlier variant's count as being busy.
        in_backward = updating["compute"] if "update_in_backward" in more else 0
        arithmetic = min(arithmetic, plan["busy_seconds"]["compute"] - in_backward)
        step = plan["seconds_per_step"]
        yield Figure(f"{name}: step", [step], "s")
        yield Figure(f"{name}: forward and backward", [arithmetic], "s")
        yield from (Figure(f"{name}: update, {lane}", [seconds], "s") for lane, seconds in updating.items() if seconds)
        yield Figure(f"{name}: busy share", [arithmetic / step], at_least=None if name == "host alone" else 0.75)


def adafactor_host(setting: Setting) -> Iterator[Figure]:
    """The planned host memory of a full FLUX fine-tune with Adafactor on a GPU of 8 GiB, with nothing on disk"""
    run: Flags = {"card": "rtx-3060", "device_memory": "8GiB", "host_memory": "32GiB"}
    plan = plan_full_flux(setting, 512, run | IN_BACKWARD | {"optimizer": "Adafactor", "optimizer_state": "fp32_sr"})
    if plan["disk_bytes_per_step"]:
        raise BenchError("the plan's step uses the disk.")
    yield Figure("step", [plan["seconds_per_step"]], "s")
    yield Figure("GPU peak", [plan["peak_device_bytes"] / GIB], "GiB")
    host = plan["peak_host_bytes"] + plan["host_reserve_bytes"]
    yield Figure("host peak, with the reserve", [host / GIB], "GiB", at_most=32)
