"""The modelled step of a full-size FLUX ControlNet against two lower bounds, and where it loses its time."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pipelines
from runs import Flags, flux_controlnet, write_data

from suite.figures import Figure
from suite.setting import NO_CARD, Setting, output_of, program

SET_UPS = {
    "A100": ("a100-80gb", 1),
    "RTX 4090": ("rtx-4090", 1),
    "RTX 3060": ("rtx-3060", 1),
    "two RTX 4090": ("rtx-4090", 2),
}
# Every block costs the same. The ControlNet's 4 have a forward and two backward products, the base's 57 one of each.
CONTROLNET_FORWARD_SHARE = 4 / (3 * 4 + 2 * 57)
SAMPLES = 4
GOALS = {"RTX 4090": 1.25, "RTX 3060": 1.12, "two RTX 4090": 1.25}


def losses(trace: Path, compute_seconds: float) -> dict[str, float]:
    """The seconds of the trace's last step in which the GPU does no forward or backward, by cause."""
    lanes: dict[str, list[tuple[float, float, str]]] = {"host worker": [], "upload": []}
    for event in json.loads(trace.read_text())["traceEvents"]:
        if event["ph"] == "X":
            span = (event["ts"] / 1e6, (event["ts"] + event["dur"]) / 1e6, event["name"])
            lanes.setdefault(event["cat"], []).append(span)
    start, end = sorted(stop for _, stop, name in lanes["host waits"] if name == "the gradient norm")[-2:]
    work = sorted(span for span in lanes["compute"] if start <= span[0] and span[1] <= end)

    def is_busy(lane: str, moment: float) -> bool:
        return any(begin <= moment < stop for begin, stop, _ in lanes[lane])

    found = {"the GPU updates": sum(stop - begin for begin, stop, name in work if name.startswith("update "))}
    # A span lasts until the next bucket's first operator, so it includes backward's waits for room for its gradients.
    spans = sum(stop - begin for begin, stop, _ in work)
    found["idle within a block"] = spans - found["the GPU updates"] - compute_seconds
    for (_, idle_from, _), (idle_until, _, name) in itertools.pairwise([(start, start, ""), *work, (end, end, "")]):
        if idle_until - idle_from < 1e-6:
            continue
        middle = (idle_from + idle_until) / 2
        if is_busy("upload", middle):
            cause = "the link brings " + (
                "a double block" if name.startswith("transformer_blocks") else "other weights"
            )
        else:
            cause = "the host updates" if is_busy("host worker", middle) else "neither link nor host is busy"
        found[f"idle while {cause}"] = found.get(f"idle while {cause}", 0) + idle_until - idle_from
    return found


def modelled(setting: Setting) -> Iterator[Figure]:
    """A full-size FLUX ControlNet's modelled step on four set-ups of GPUs, against its lower bound"""
    model = pipelines.write_configs(pipelines.flux(), setting.scratch / "configs")
    # Validation is no part of a step, and rehearsing it takes time.
    run = {
        name: value
        for name, value in flux_controlnet(model, write_data(setting.scratch / "pairs")).items()
        if not name.startswith("validation")
    }

    def plan(more: Flags) -> dict[str, Any]:
        flags = run | more | {"device": "sim", "host_memory": "128GiB", "output_dir": setting.scratch / "plan"}
        words = [flags.pop("program"), "--dry_run", *(f"--{name}={value}" for name, value in flags.items())]
        output_of([program("dt_launch"), *words], NO_CARD)
        return dict(json.loads((setting.scratch / "plan/plan.json").read_text()))

    trace = setting.scratch / "trace.json"
    for name, (card, ranks) in SET_UPS.items():
        real = plan({"card": card, "num_processes": ranks, "trace": trace})
        roomy = plan({"card": card, "device_memory": "1024GiB"})
        busy, step = dict(real["busy_seconds"]), real["seconds_per_step"]
        yield Figure(f"{name}: step", [step], "s")
        yield from (Figure(f"{name}: {part}", [seconds], "s") for part, seconds in busy.items() if seconds > 0)
        lost = losses(trace, busy["compute"])
        yield from (Figure(f"{name}: {cause}", [seconds], "s") for cause, seconds in lost.items() if seconds >= 0.001)
        # The base waits for the ControlNet, so only the ControlNet's first forward can run beside the update.
        hidden = roomy["busy_seconds"]["compute"] * CONTROLNET_FORWARD_SHARE * real["choices"]["micro_batch"] / SAMPLES
        exposed = max(busy.pop("host_update") - hidden, 0)
        yield Figure(f"{name}: step against its bound", [step / (max(busy.values()) + exposed)], at_most=1.1)
        ratio = step / roomy["seconds_per_step"]
        yield Figure(f"{name}: step against a GPU with memory for everything", [ratio], at_most=GOALS.get(name))
