"""What each GPU of one machine or of eight gets done, against one GPU alone. All times are modelled."""

import json
import os
import subprocess
from collections.abc import Iterator
from typing import Any

import pipelines
from runs import GIB, Flags, arguments_of, dreambooth, flux_controlnet, write_data

from suite.figures import BenchError, Figure
from suite.setting import NO_CARD, Setting, program

CARDS = {"RTX 4090": ("rtx-4090", 24 * GIB), "A100": ("a100-80gb", 80 * GIB)}
GPUS_ON_A_MACHINE = 8
GOALS = {1: 0.9, 8: 0.8}
PROCESS_BYTES = GIB // 2
#: The number of DeviceKind::Sim.
SIMULATED = 3


def rehearse(flags: Flags, setting: Setting, card: str, ranks: int, host_bytes: int) -> dict[str, Any]:
    """Returns the plan that rank 0 of such a job would get.

    A dry run needs all of the job's ranks, so this starts only the rehearsal, as runtime/plan/plan.cpp would.
    """
    profile, device_bytes = CARDS[card]
    hardware = [ranks, min(ranks, GPUS_ON_A_MACHINE), SIMULATED, profile, device_bytes, host_bytes, PROCESS_BYTES]
    variables = {"DT_REHEARSAL": " ".join(map(str, hardware)) + " 0 0 0\f", "OMP_NUM_THREADS": "1"}
    words = arguments_of(flags | {"device": "sim", "card": profile, "dry_run": True}, setting.scratch / "plan")
    done = subprocess.run(
        ["bash", "-c", 'exec "$@" 213>&1 >/dev/null', "bash", program("dt_launch"), *words],
        env=os.environ | NO_CARD | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != 0 or not (plan := json.loads(done.stdout.partition("\f")[0]))["fits"]:
        raise BenchError(f"{ranks} of the {card} have no plan:\n{done.stdout}{done.stderr}")
    return dict(plan)


def full_size_runs(setting: Setting) -> dict[str, Flags]:
    """Validation is no part of a step, and rehearsing it takes time."""
    model = pipelines.write_configs(pipelines.flux(), setting.scratch / "configs")
    data = write_data(setting.scratch / "pairs")
    runs = {"ControlNet": flux_controlnet(model, data), "full fine-tune": dreambooth(model, data, "bf16", 512)}
    return {
        name: {flag: value for flag, value in flags.items() if not flag.startswith("validation")}
        for name, flags in runs.items()
    }


def compare(name: str, flags: Flags, setting: Setting, card: str, host_bytes: int) -> Iterator[Figure]:
    alone = rehearse(flags, setting, card, 1, host_bytes)["seconds_per_step"]
    yield Figure(f"{name}, one {card}: step", [alone], "s")
    for machines, goal in GOALS.items():
        plan = rehearse(flags, setting, card, machines * GPUS_ON_A_MACHINE, host_bytes)
        label = f"{name}, {machines} x {GPUS_ON_A_MACHINE} {card}"
        yield Figure(f"{label}: step", [plan["seconds_per_step"]], "s")
        yield from (Figure(f"{label}: {part}", [plan["busy_seconds"][part]], "s") for part in ("compute", "collective"))
        yield Figure(f"{label}: efficiency", [alone / plan["seconds_per_step"]], at_least=goal)


def efficiency(setting: Setting) -> Iterator[Figure]:
    """Full-size FLUX's modelled samples a second for each of 8 and of 64 GPUs, against one GPU's"""
    runs = full_size_runs(setting)
    for card in CARDS:
        yield from compare("ControlNet", runs["ControlNet"], setting, card, 128 * GIB)
    yield from compare("full fine-tune", runs["full fine-tune"], setting, "A100", 256 * GIB)
