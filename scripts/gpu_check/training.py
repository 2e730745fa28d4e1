"""The checks that run the ControlNet trainer: on the demo's model, and at FLUX.1-dev's size."""

import json
import math
import re
import shutil
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import machine
from report import excerpt
from runner import Check, CheckError, Command, Runner, SkipError, StatusError
from suites import Layout, alone

FITTING = machine.ROOT / "bench/fitting"
sys.path.append(str(FITTING))

import runs  # noqa: E402

GIB = 1 << 30
MIB = 1 << 20
# docs/gpu.md gives the reasons.
LEAST_PEAK_RATIO = 0.9
MOST_PEAK_RATIO = 1.25
PEAK_ALLOWANCE = 128 * MIB
LOSS_TOLERANCE = 0.02

PEAK_FLAGS = "--weight_cache 0 --max_train_steps 3 --lr_warmup_steps 0 --max_train_samples 16"
FEW_IMAGES = "--num_validation_images 1 --validation_inference_steps 1"
#: On the stand-in nothing can be learnt, so a few steps show all that there is to see.
REHEARSAL_FLAGS = "--max_train_steps 5 --max_train_samples 32"
PEAK_CASES = {
    "offloaded": "--micro_batch_size 384 --train_batch_size 384 --offload_optimizer_device cpu "
    "--offload_param_device cpu",
    "resident and recomputed": "--micro_batch_size 512 --train_batch_size 512 --gradient_checkpointing --zero_stage 0 "
    "--offload_optimizer_device none --offload_param_device none",
}

#: In GiB. None is the whole GPU.
BUDGETS = {"card": None, "24GiB": 24, "12GiB": 12, "6GiB": 6}
WARM_UP_STEPS, TIMED_STEPS = 2, 4
#: Enough for every run's plan to keep all weights in host memory. Under the stand-in it is not really taken.
STAND_IN_HOST_MEMORY = "96GiB"


@dataclass
class Step:
    loss: float
    seconds: float
    peak: int


def read_steps(folder: Path) -> list[Step]:
    try:
        rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        steps = [Step(float(row["loss"]), float(row["seconds"]), int(row["peak_device_bytes"])) for row in rows]
    except (ValueError, KeyError, TypeError):
        steps = []
    if not steps:
        raise CheckError(f"the run in {folder.name} did not report a finite loss and a peak for every step")
    return steps


def train(runner: Runner, check: Check, layout: Layout, device: str, flags: str = "") -> list[Step]:
    """Trains the demo's model in a process of its own, since the simulator and CUDA cannot share one."""
    folder = runner.scratch / f"{check.log.stem}-{device}"
    shutil.rmtree(folder, ignore_errors=True)
    command: Command = [runner.program("dt_launch"), "train_controlnet", "--device", device, "--output_dir", folder]
    layout.check_transport(layout.run(check, [*command, "--config_file", "/dev/null", *flags.split()]))
    check.result.on_gpu |= device == "cuda"
    return read_steps(folder)


def learn(runner: Runner, name: str, layout: Layout, flags: str = "") -> None:
    with runner.check(name) as check:
        steps = train(runner, check, layout, "cuda", f"{flags} {REHEARSAL_FLAGS if runner.stand_in else ''}")
        if runner.stand_in:
            check.result.note = f"{len(steps)} steps ran; the loss was not judged"
            return
        tenth = math.ceil(len(steps) / 10)
        first, last = (sum(step.loss for step in part) / tenth for part in (steps[:tenth], steps[-tenth:]))
        check.result.note = f"loss from {first:.3f} to {last:.3f} in {len(steps)} steps"
        if last >= first:
            raise CheckError(f"it learnt nothing: {check.result.note}")


def check_it_fitted(check: Check) -> None:
    """A trainer recovers from running out of memory, and then ends well."""
    if "ran out of device memory" in check.log.read_text(errors="replace"):
        raise CheckError(f"memory ran out: {check.result.note}")


def peaks(runner: Runner) -> None:
    # Where LibTorch sees a GPU, it allocates pinned memory through CUDA, even for the simulator.
    no_gpu = Layout("no GPU", 1, [])
    for name, case in PEAK_CASES.items():
        with runner.check(f"peaks, {name}") as check:
            flags = f"{PEAK_FLAGS} {FEW_IMAGES} {case}"
            # The last step counts, since the first one's peak includes the encoders'.
            sim = train(runner, check, no_gpu, "sim", flags)[-1]
            least, most = LEAST_PEAK_RATIO * sim.peak, int(MOST_PEAK_RATIO * sim.peak) + PEAK_ALLOWANCE
            # A GPU's peak includes idle blocks, which the allocator gives back only when it reaches its budget.
            gpu = train(runner, check, alone(runner), "cuda", f"{flags} --device_memory {most}")[-1]
            check.result.note = (
                f"{gpu.peak / MIB:.0f} MiB on the GPU, {sim.peak / MIB:.0f} simulated, "
                f"{least / MIB:.0f} to {most / MIB:.0f} allowed; "
            )
            figures = f"loss {gpu.loss:.5f} and {sim.loss:.5f}; {gpu.seconds:.3f} s a step on the GPU"
            check.result.note += "the loss was not judged" if runner.stand_in else figures
            check_it_fitted(check)
            if not least <= gpu.peak <= most:
                raise CheckError(f"the peaks differ: {check.result.note}")
            if not runner.stand_in and not math.isclose(gpu.loss, sim.loss, rel_tol=LOSS_TOLERANCE):
                raise CheckError(f"the losses differ: {check.result.note}")


def weights_folder(runner: Runner) -> Path:
    return runner.scratch / ("flux-sparse" if runner.stand_in else "flux")


def write_weights(runner: Runner, check: Check, python: Path) -> Path:
    """They are kept for the next part, and take their final name only when they are whole."""
    folder, unfinished = weights_folder(runner), runner.scratch / "flux-unfinished"
    if not folder.exists():
        try:
            check.run(
                [python, "-B", FITTING / "flux_weights.py", unfinished, *(["--sparse"] if runner.stand_in else [])]
            )
            unfinished.rename(folder)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
    return folder


def with_weights(runner: Runner, name: str, work: Callable[[Check, Path], None]) -> None:
    """Makes a check of some work on the weights."""
    if python := machine.python_with(["torch", "numpy"]):
        with runner.check(name) as check:
            work(check, write_weights(runner, check, python))
    else:
        runner.skip(name, "needs a Python with torch and numpy")


def drop_weights_after(step: str, runner: Runner) -> None:
    """They stay while the step has parts that have not run."""
    if not any(part.startswith(step) for part in runner.report.not_run()):
        shutil.rmtree(weights_folder(runner), ignore_errors=True)


@dataclass
class FullSizeRun:
    plan: dict[str, Any]
    peak: int
    #: The seconds of each step after the warm-up.
    times: list[float]

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)


def output_folder(runner: Runner, check: Check) -> Path:
    return runner.scratch / check.log.stem


def train_full_size(runner: Runner, check: Check, flags: runs.Flags, layout: Layout | None = None) -> FullSizeRun:
    folder, layout = output_folder(runner, check), layout or alone(runner)
    flags = flags | {"config_file": "/dev/null", "device": "cuda", "max_train_steps": WARM_UP_STEPS + TIMED_STEPS}
    flags.setdefault("host_memory", STAND_IN_HOST_MEMORY if runner.stand_in else None)
    shutil.rmtree(folder, ignore_errors=True)
    try:
        command: Command = [runner.program("dt_launch"), *runs.arguments_of(flags, folder)]
        output = layout.run(check, command, CUDA_STAND_IN_THIN_HOST="1")
    except StatusError as error:
        if shortage := re.search(r"has (\S+ \w+) free\. The result takes about (\S+ \w+)", error.output):
            raise SkipError(f"needs {shortage[2]} of disk for a result, and {shortage[1]} is free") from None
        raise
    finally:
        for file in folder.rglob("*.safetensors"):  # The result takes gigabytes.
            file.unlink()
    layout.check_transport(output)
    steps, plan = read_steps(folder), json.loads((folder / "plan.json").read_text())
    if not plan["fits"]:
        raise CheckError("the run had no plan")
    check.result.on_gpu, check.result.output = True, excerpt(output)
    return FullSizeRun(plan, max(step.peak for step in steps), [step.seconds for step in steps[WARM_UP_STEPS:]])


def full_size(runner: Runner, budget: int | None) -> None:
    def train_within_budget(check: Check, model: Path) -> None:
        data = runs.write_data(runner.scratch / "flux-data")
        flags = runs.flux_controlnet(model, data) | {
            "device_memory": f"{budget}GiB" if budget else None,
            "validation_image": data / "0.png",
            "num_validation_images": 1,
            "validation_inference_steps": 2,
        }
        run = train_full_size(runner, check, flags)
        timed = (
            "not timed" if runner.stand_in else f"{run.seconds:.2f} s ({min(run.times):.2f} to {max(run.times):.2f})"
        )
        check.result.note = (
            f"peak {run.peak / GIB:.2f} GiB, {run.plan['peak_device_bytes'] / GIB:.2f} planned; "
            f"step {timed}, {run.plan['seconds_per_step']:.2f} s modelled on {run.plan['card']}"
        )
        check_it_fitted(check)
        if run.peak > (budget * GIB if budget else runner.gpus[0].memory):
            raise CheckError(f"the peak is above the budget: {check.result.note}")

    name = f"full_size, {f'{budget} GiB' if budget else 'the whole GPU'}"
    if budget and budget * GIB > runner.gpus[0].memory:
        runner.skip(name, f"the GPU has only {runner.gpus[0].memory / GIB:.1f} GiB")
    else:
        with_weights(runner, name, train_within_budget)
    drop_weights_after("full_size", runner)
