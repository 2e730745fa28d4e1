"""How often the ranks must all wait for each other, counted in the traces of real runs on two ranks."""

import collections
import json
from collections.abc import Iterator
from pathlib import Path

from suite import ROOT
from suite.figures import Figure
from suite.setting import NO_CARD, Command, Setting, output_of, program

#: No meeting comes this often in a step, unless it comes in every micro-batch.
MICRO_BATCHES = 8
TINY_FLUX = ["--heads=1", "--double_blocks=1", "--single_blocks=1", "--side=2", "--text_tokens=2"]


def meetings_by_step(trace: Path) -> list[collections.Counter[str]]:
    """Rank 0's meetings from each step's norm to the next one's, by name."""
    events = json.loads(trace.read_text())["traceEvents"]
    waits = sorted((event["ts"], event["name"]) for event in events if event["pid"] == 1 and event["ph"] == "X")
    steps = [collections.Counter[str]()]
    for _, name in waits:
        if name == "the gradient norm":
            steps.append(collections.Counter())
        elif name.startswith("meeting for "):
            steps[-1][name] += 1
    return steps[1:-1]


def figures_of(name: str, step: collections.Counter[str]) -> Iterator[Figure]:
    yield Figure(f"{name}: in a micro-batch", [sum(count // MICRO_BATCHES for count in step.values())], at_most=1)
    yield Figure(f"{name}: once more in a step", [sum(count % MICRO_BATCHES for count in step.values())])


def meetings(setting: Setting) -> Iterator[Figure]:
    """Blocking meetings of all ranks, in a C++ program, a trainer and a Python script"""
    trace = setting.scratch / "meetings.json"

    def run(command: Command) -> list[collections.Counter[str]]:
        flags = ["--num_processes=2", "--device=cpu", f"--gradient_accumulation_steps={MICRO_BATCHES}"]
        output_of([program("dt_launch"), *flags, f"--trace={trace}", *command], NO_CARD)
        return meetings_by_step(trace)

    yield from figures_of("a C++ program", run([program("bench_step"), "--steps=3", *TINY_FLUX])[-1])
    trainer = ["train_controlnet", "--max_train_steps=3", "--max_train_samples=16", "--train_batch_size=1"]
    yield from figures_of("the ControlNet trainer", run([*trainer, "--output_dir", setting.scratch / "meetings"])[-1])
    _, whole, _, partial = run([ROOT / "bench/accumulating_script.py"])
    yield from figures_of("a script", whole)
    yield from figures_of("a script with an unused parameter", partial)
