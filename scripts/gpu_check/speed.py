"""Times on a real GPU what docs/benchmarks.md models. A goal that is missed is only reported, as by bench/run."""

import contextlib
import functools
import json
import re
import shutil
import statistics
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import machine
import training
from runner import Check, CheckError, Command, Runner, StatusError
from suites import alone, apart, is_possible
from training import GIB, TIMED_STEPS, WARM_UP_STEPS

import runs  # isort: skip (training has put its folder on the path)

#: The goals were set for an RTX 4090, so offloaded runs get its memory.
BUDGET_GIB = 24
#: What the resident runs need, with some room to spare.
RESIDENT_GIB = 64
RESIDENT = {"offload_param_device": "none", "offload_optimizer_device": "none"}
NOT_TIMED = "the runs came to their end, and were not timed"

LORA_SCRIPT = training.FITTING / "lora_script.py"
LORA_MODEL = "Qwen-Image"
LONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
FSDP2 = {
    "ACCELERATE_USE_FSDP": "true",
    "FSDP_VERSION": "2",
    "FSDP_OFFLOAD_PARAMS": "true",
    "FSDP_RESHARD_AFTER_FORWARD": "true",
    "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
}
DEEPSPEED = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu", "pin_memory": True}},
}


def has_room(runner: Runner, name: str, gpu_gib: int, host_gib: int) -> bool:
    """Skips the check unless the machine has that much. On the stand-in, host memory is not really taken."""
    available = int(machine.matching_lines(machine.MEMORY_INFO, r"^MemAvailable:\s*(\d+)")[0]) << 10
    if runner.gpus[0].memory < gpu_gib * GIB:
        runner.skip(name, f"needs a GPU of {gpu_gib} GiB")
    elif available < host_gib * GIB and not runner.stand_in:
        runner.skip(name, f"needs {host_gib} GiB of host memory, and {available / GIB:.0f} GiB is available")
    else:
        return True
    return False


def budget(runner: Runner) -> runs.Flags:
    """A GPU that is sold as 24 GB has a little less, and then all of it is taken."""
    return {"device_memory": f"{BUDGET_GIB}GiB" if runner.gpus[0].memory > BUDGET_GIB * GIB else None}


def step_flags(runner: Runner, recipe: Callable[[Path, Path], runs.Flags], model: Path) -> runs.Flags:
    """Validation is no part of a step. The list repeats its pairs, so that no step is cut short by an epoch's end."""
    data = runs.write_data(runner.scratch / "flux-repeated")
    listing = data / "metadata.jsonl"
    listing.write_text(listing.read_text() * len(runner.gpus))
    return {name: value for name, value in recipe(model, data).items() if not name.startswith("validation")}


def dreambooth(resolution: int) -> Callable[[Path, Path], runs.Flags]:
    return lambda model, data: runs.dreambooth(model, data, "bf16", resolution) | {"save_weight_dtype": "bf16"}


def controlnet(runner: Runner) -> None:
    def compare(check: Check, model: Path) -> None:
        flags = step_flags(runner, runs.flux_controlnet, model)
        offloaded = training.train_full_size(runner, check, flags | budget(runner))
        resident = training.train_full_size(runner, check, flags | RESIDENT)
        training.check_it_fitted(check)
        check.result.note = (
            NOT_TIMED
            if runner.stand_in
            else f"{offloaded.seconds:.2f} s in {BUDGET_GIB} GiB against {resident.seconds:.2f} s resident: "
            f"{offloaded.seconds / resident.seconds:.2f} (goal 1.25)"
        )

    if has_room(runner, name := "speed, ControlNet", RESIDENT_GIB, 48):
        training.with_weights(runner, name, compare)


def gpus(runner: Runner) -> None:
    def compare(check: Check, model: Path) -> None:
        flags = step_flags(runner, runs.flux_controlnet, model) | budget(runner)
        one, every = (training.train_full_size(runner, check, flags, layout(runner)) for layout in (alone, apart))
        check.result.note = (
            NOT_TIMED
            if runner.stand_in
            else f"{every.seconds:.2f} s on {len(runner.gpus)} GPUs against {one.seconds:.2f} s on one, with the same "
            f"samples for each: {one.seconds / every.seconds:.0%} efficiency (goal 90%)"
        )

    name = "speed, several GPUs"
    if is_possible(runner, name, apart(runner)) and has_room(runner, name, 6, 48):
        training.with_weights(runner, name, compare)


@contextlib.contextmanager
def sampling_utilisation(gpu: machine.Gpu, metrics: Path) -> Iterator[list[int]]:
    """Collects the driver's percentages of time in which a kernel ran, while the timed steps are under way."""
    samples: list[int] = []
    ended = threading.Event()

    def sample() -> None:
        question = ["nvidia-smi", f"--id={gpu.label}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
        while not ended.wait(0.1):
            if WARM_UP_STEPS <= len(machine.matching_lines(metrics, "^.")) < WARM_UP_STEPS + TIMED_STEPS:
                samples.extend(int(word) for word in machine.ask(*question)[1].splitlines() if word.isdigit())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield samples
    finally:
        ended.set()
        sampler.join()


def fine_tune(runner: Runner) -> None:
    def measure(check: Check, model: Path) -> None:
        flags = step_flags(runner, dreambooth(1024), model) | budget(runner) | {"optimizer_state": "8bit_sr"}
        folder = training.output_folder(runner, check)
        shutil.rmtree(folder, ignore_errors=True)  # An earlier run's steps must not start the sampling.
        with sampling_utilisation(runner.gpus[0], folder / "metrics.jsonl") as samples:
            run = training.train_full_size(runner, check, flags)
        busy = (
            f"busy {statistics.mean(samples):.0f}% of it (goal 75%)" if samples else "nvidia-smi did not say how busy"
        )
        check.result.note = NOT_TIMED if runner.stand_in else f"{run.seconds:.2f} s a step; {busy}"

    if has_room(runner, name := "speed, full fine-tune", 12, 96):
        training.with_weights(runner, name, measure)


def adafactor(runner: Runner) -> None:
    """The trainer refuses budgets that it cannot keep, so a run that ends has fitted."""

    def measure(check: Check, model: Path) -> None:
        flags = step_flags(runner, dreambooth(512), model) | {"device_memory": "8GiB", "host_memory": "32GiB"}
        flags |= {
            "optimizer": "Adafactor",
            "optimizer_state": "fp32_sr",
            "update_in_backward": True,
            "max_grad_norm": 0,
        }
        run = training.train_full_size(runner, check, flags)
        check.result.note = (
            f"peak {run.peak / GIB:.2f} GiB, with {run.plan['peak_host_bytes'] / GIB:.1f} GiB planned on the host; "
            + ("not timed" if runner.stand_in else f"{run.seconds:.2f} s a step")
        )
        training.check_it_fitted(check)

    if has_room(runner, name := "speed, Adafactor in 8 and 32 GiB", 8, 32):
        training.with_weights(runner, name, measure)


def lora_peers(runner: Runner) -> dict[str, dict[str, str]]:
    """The variables with which accelerate offloads the weights. DeepSpeed may lie where bench/run has put it."""
    peers = {"FSDP2": FSDP2}
    packages = runner.build / "bench/packages"
    if (packages / "deepspeed").exists() or machine.python_with(["deepspeed"]):
        config = runner.scratch / "deepspeed.json"
        config.write_text(json.dumps(DEEPSPEED))
        peers["DeepSpeed"] = {
            "ACCELERATE_USE_DEEPSPEED": "true",
            "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(config),
            "ACCELERATE_DEEPSPEED_ZERO3_INIT": "false",
            "PYTHONPATH": machine.in_front("PYTHONPATH", packages),
        }
    return peers


def compare_lora(runner: Runner, check: Check, python: Path, model: Path) -> None:
    def seconds(*start: str | Path, **variables: str) -> float:
        command: Command = [*start, LORA_SCRIPT, LORA_MODEL, model, WARM_UP_STEPS + TIMED_STEPS]
        output = alone(runner).run(check, command, CUDA_STAND_IN_THIN_HOST="1", **variables)
        if not (timed := re.findall(r"^step: (\S+) s", output, re.MULTILINE)[WARM_UP_STEPS:]):
            raise CheckError("the script reported no step")
        return statistics.median(map(float, timed))

    check.run([python, LORA_SCRIPT, LORA_MODEL, model, 0])
    launcher: list[str | Path] = [runner.program("dt_launch"), "--config_file", "/dev/null", "--device", "cuda"]
    host = ["--host_memory", training.STAND_IN_HOST_MEMORY] if runner.stand_in else []
    own = seconds(*launcher, "--device_memory", f"{BUDGET_GIB}GiB", *host, DT_PYTHON=str(python))
    resident = seconds(python)
    check.result.on_gpu = True
    if runner.stand_in:  # The peers would really take the host's memory.
        check.result.note = NOT_TIMED
        return
    notes = [f"{own:.2f} s in {BUDGET_GIB} GiB against {resident:.2f} s resident: {own / resident:.2f} (goal 1.10)"]
    for name, variables in lora_peers(runner).items():
        try:
            notes.append(f"{name} offloaded {seconds(python, **LONE_RANK, **variables):.2f} s")
        except StatusError as error:  # That is no fault of dt's.
            notes.append(f"{name} did not run ({error})")
    check.result.note = "; ".join(notes)


def lora(runner: Runner) -> None:
    name, model = "speed, LoRA script", runner.scratch / "lora-model"
    if not (python := machine.python_with(["torch", "accelerate", "diffusers", "peft"])):
        runner.skip(name, "needs a Python with torch, accelerate, diffusers and peft")
    elif has_room(runner, name, RESIDENT_GIB, 64):
        with runner.check(name) as check:
            try:
                compare_lora(runner, check, python, model)
            finally:
                shutil.rmtree(model, ignore_errors=True)


def run(part: Callable[[Runner], None], runner: Runner) -> None:
    part(runner)
    training.drop_weights_after("speed", runner)


PARTS = {
    f"speed:{part.__name__}": functools.partial(run, part) for part in (controlnet, fine_tune, adafactor, gpus, lora)
}
