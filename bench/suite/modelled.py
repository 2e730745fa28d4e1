"""The modelled step of a full-size FLUX ControlNet, against two lower bounds."""

import json
from collections.abc import Iterator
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


def modelled(setting: Setting) -> Iterator[Figure]:
    """A full-size FLUX ControlNet's modelled step on four set-ups of cards, against its lower bound"""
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

    for name, (card, ranks) in SET_UPS.items():
        real, roomy = plan({"card": card, "num_processes": ranks}), plan({"card": card, "device_memory": "1024GiB"})
        busy, step = dict(real["busy_seconds"]), real["seconds_per_step"]
        yield Figure(f"{name}: step", [step], "s")
        yield from (Figure(f"{name}: {part}", [seconds], "s") for part, seconds in busy.items() if seconds > 0)
        # The base waits for the ControlNet, so only the ControlNet's first forward can run beside the update.
        hidden = roomy["busy_seconds"]["compute"] * CONTROLNET_FORWARD_SHARE * real["choices"]["micro_batch"] / SAMPLES
        exposed = max(busy.pop("host_update") - hidden, 0)
        yield Figure(f"{name}: step against its bound", [step / (max(busy.values()) + exposed)], at_most=1.1)
        yield Figure(f"{name}: step against a card with memory for everything", [step / roomy["seconds_per_step"]])
