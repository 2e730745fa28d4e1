"""Rows that are programs of their own, which print their tables and judge themselves."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator

from suite import ROOT
from suite.figures import BenchError, Figure
from suite.setting import NO_CARD, Command, Setting, output_of, program

DEMO_FLAGS = {
    "fp32": [],
    "8bit": ["--use_8bit_adam"],
    "8bit_sr": ["--optimizer_state", "8bit_sr", "--mixed_precision", "bf16"],
}


def show(command: Command) -> Iterator[Figure]:
    status = subprocess.run(list(map(str, command)), env=os.environ | NO_CARD, check=False).returncode
    if status != 0:
        raise BenchError(f"it ended with status {status}.")
    return iter(())


def script(name: str, *arguments: object) -> Iterator[Figure]:
    return show([sys.executable, ROOT / "bench" / name, *arguments])


def overlap(setting: Setting) -> Iterator[Figure]:
    """A step with paged weights against its lower bound, simulated"""
    return show([program("bench_overlap")])


def activations(setting: Setting) -> Iterator[Figure]:
    """What keeping recomputation's inputs on the host saves and costs, simulated"""
    return show([program("bench_activations")])


def demo(setting: Setting) -> Iterator[Figure]:
    """The time of the demo, on two ranks"""
    start = time.monotonic()
    command = [program("dt_launch"), "--num_processes", 2, "train_controlnet", "--output_dir", setting.scratch / "demo"]
    output_of(command, NO_CARD)
    yield Figure("the demo's 400 steps, with its start and its images", [time.monotonic() - start], "s")


def eight_bit(setting: Setting) -> Iterator[Figure]:
    """Host memory and the demo's loss with each --optimizer_state"""
    report = output_of([program("state_test"), "--gtest_filter=*HostBytes*"], NO_CARD)
    for state, size in zip(DEMO_FLAGS, re.findall(r"for each parameter: (\S+)", report), strict=True):
        yield Figure(f"{state}: host memory for a parameter", [float(size)], "bytes")
    for state, flags in DEMO_FLAGS.items():
        folder = setting.scratch / state
        command = [program("dt_launch"), "train_controlnet", "--train_batch_size", 16, "--output_dir", folder]
        output_of([*command, *flags], NO_CARD)
        losses = [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()][-100:]
        yield Figure(f"{state}: the demo's mean loss in its last 100 steps", [10 * sum(losses)], "/1000")


def fit_table(setting: Setting) -> Iterator[Figure]:
    """Plans for full-size runs on small GPUs"""
    return script("fitting/measure.py", "table", "--verbose", "--scratch", setting.scratch)


def fit_accuracy(setting: Setting) -> Iterator[Figure]:
    """Planned peaks beside those of real runs on the simulated GPU"""
    return script("fitting/measure.py", "accuracy", "--scratch", setting.scratch)


def full_size(setting: Setting) -> Iterator[Figure]:
    """The same at FLUX.1-dev's size; needs 45 GB of disk and 22 GiB of memory"""
    return script("fitting/measure.py", "full-size", "--verbose", "--scratch", setting.scratch)


def stand_in(setting: Setting) -> Iterator[Figure]:
    """The planned full-size runs on the stand-in GPU, with and without expandable segments"""
    return script("fitting/stand_in.py", "--scratch", setting.scratch)


def any_script(setting: Setting) -> Iterator[Figure]:
    """Dry runs of a LoRA script for three large transformers, beside their runs on the stand-in GPU"""
    return script("fitting/scripts.py")


def host_cost(setting: Setting) -> Iterator[Figure]:
    """The processor time of that script's step on the stand-in GPU, beside plain accelerate's"""
    return script("fitting/scripts.py", "--host_cost")


def kills(setting: Setting) -> Iterator[Figure]:
    """A run that is killed and resumed 100 times"""
    return script("kills.py")


def flat_memory(setting: Setting) -> Iterator[Figure]:
    """Memory, files and threads through 2,000 steps"""
    return script("flat_memory.py")


def data_scale(setting: Setting) -> Iterator[Figure]:
    """The start of a run as its data grow tenfold"""
    return script("data_scale.py")


def optimizers(setting: Setting) -> Iterator[Figure]:
    """A machine's host bytes for an fp32 parameter, under each optimizer in a plain loop on two simulated GPUs"""
    flags = ["--num_processes", 2, "--device", "sim", "--bucket_size", "4MiB", "--weight_cache", 0]
    for name in ("AdamW", "SGD", "Adafactor", "Muon", "Prodigy", "AdamWScheduleFree", "Lion"):
        command = [program("dt_launch"), *flags, ROOT / "bench/optimizers.py", name, 2 if setting.tiny else 32]
        yield Figure(name, [float(output_of(command, NO_CARD | {"DT_PYTHON": sys.executable}))], "bytes")


ROWS = [
    overlap,
    activations,
    demo,
    eight_bit,
    optimizers,
    fit_table,
    fit_accuracy,
    full_size,
    stand_in,
    any_script,
    host_cost,
    kills,
    flat_memory,
    data_scale,
]
