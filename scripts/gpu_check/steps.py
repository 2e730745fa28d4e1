"""The steps, each of one check or more."""

import json
import math
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import machine
from runner import Check, CheckError, Command, Runner

MIB = 1 << 20
# docs/gpu.md gives the reasons.
LEAST_PEAK_RATIO = 0.9
MOST_PEAK_RATIO = 1.25
PEAK_ALLOWANCE = 128 * MIB
LOSS_TOLERANCE = 0.02

PEAK_FLAGS = "--weight_cache 0 --max_train_steps 3 --lr_warmup_steps 0 --max_train_samples 16"
FEW_PICTURES = "--num_validation_images 1 --validation_inference_steps 1"
PEAK_CASES = {
    "offloaded": "--micro_batch_size 384 --train_batch_size 384 --offload_optimizer_device cpu "
    "--offload_param_device cpu",
    "resident and recomputed": "--micro_batch_size 512 --train_batch_size 512 --gradient_checkpointing --zero_stage 0 "
    "--offload_optimizer_device none --offload_param_device none",
}
BENCH_ROWS = ["step", "offload", "controlnet", "start"]
REFERENCE_PACKAGES = ["pytest", "torch", "diffusers", "transformers", "accelerate", "sentencepiece", "PIL"]


def mpirun(ranks: int) -> Command:
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", ranks]


def shell(check: Check, line: str, *arguments: str, may_prompt: bool = False) -> None:
    """Runs a line that uses the functions of scripts/common.sh."""
    check.run(["bash", "-c", f"source scripts/common.sh; {line}", "bash", *arguments], may_prompt=may_prompt)


def build(runner: Runner) -> None:
    """Nothing is installed unless it proves to be missing, so a machine with no network will do."""
    with runner.check("build") as check:
        if not machine.find_libtorch():
            shell(check, "install_system_packages; install_python_packages build", may_prompt=True)
            runner.report.machine = machine.describe()
        torch = machine.find_libtorch()
        if not torch:
            raise CheckError("no LibTorch was found; name its folder in CMAKE_PREFIX_PATH")

        # CMake reads the variable CMAKE_PREFIX_PATH after this option, so other packages there are still found.
        options = [f"-DCMAKE_PREFIX_PATH={torch}", "-DDT_WITH_CUDA=ON", "-DDT_BUILD_TESTS=ON"]
        configure: Command = ["cmake", "-S", ".", "-B", runner.build, *options]
        generator = {"CMAKE_GENERATOR": "Ninja"} if shutil.which("ninja") else {}
        try:
            output = check.run(configure, generator)
        except (CheckError, FileNotFoundError):
            shell(check, "install_system_packages", may_prompt=True)
            (runner.build / "CMakeCache.txt").unlink(missing_ok=True)
            output = check.run(configure, {"CMAKE_GENERATOR": "Ninja"})
        if "CUDA and NCCL: ON" not in output:
            raise CheckError(f"the LibTorch in {torch} has no CUDA, or the headers of CUDA or NCCL are missing")
        shell(check, 'cmake --build "$1" --parallel "$(job_count)"', str(runner.build))


def count_passes(check: Check, passed: set[str], proof: str) -> None:
    """A suite succeeds when it skips everything, so a test with `proof` in its name must have passed."""
    if not any(proof in name for name in passed):
        raise CheckError(f"no test named *{proof}* passed, so the GPU went untested")
    check.result.note = f"{len(passed)} tests passed"
    check.result.on_gpu = True


def run_suite(runner: Runner, step: str, command: list[str], proofs: tuple[str, str]) -> None:
    """`proofs` are for ranks that share a card, and for ranks that have one each."""
    shared, apart = proofs
    cards = runner.cards
    for layout, ranks, visible, proof in (
        ("1 rank", 1, cards[:1], apart),
        ("2 ranks on one card", 2, cards[:1], shared),
        ("a rank on each card", len(cards), cards, apart),
    ):
        if visible is cards and ranks == 1:
            runner.skip(f"{step}, {layout}", "NCCL needs two cards")
            continue
        with runner.check(f"{step}, {layout}") as check:
            output = check.run(
                [*mpirun(ranks), runner.program(command[0]), *command[1:], "--gtest_color=no", "--gtest_brief=0"],
                {"CUDA_VISIBLE_DEVICES": ",".join(visible), "DT_TEST_DEVICE": "cuda", "OMP_NUM_THREADS": "1"},
            )
            count_passes(check, set(re.findall(r"\[ +OK \] (\S+)", output)), proof)


def comm(runner: Runner) -> None:
    run_suite(runner, "comm", ["comm_cuda_test"], ("/SharedCard", "/Nccl"))


def runtime(runner: Runner) -> None:
    run_suite(runner, "runtime", ["runtime_test", "--gtest_filter=-*/cpu_*"], ("/accelerator_", "/accelerator_"))


@dataclass
class Step:
    loss: float
    seconds: float
    peak: int


def train(runner: Runner, check: Check, device: str, flags: str = "", ranks: int = 1) -> list[Step]:
    """Trains the demo's model in a process of its own, since the simulator and CUDA cannot share one."""
    folder = runner.scratch / f"{check.log.stem}-{device}"
    shutil.rmtree(folder, ignore_errors=True)
    command: Command = [runner.program("dt_launch"), "train_controlnet", "--device", device, "--output_dir", folder]
    # Where LibTorch sees a card, it allocates pinned memory through CUDA, even for the simulator.
    check.run([*mpirun(ranks), *command, *flags.split()], {"CUDA_VISIBLE_DEVICES": ""} if device == "sim" else {})
    try:
        rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        steps = [Step(float(row["loss"]), float(row["seconds"]), int(row["peak_device_bytes"])) for row in rows]
    except (ValueError, KeyError, TypeError):
        steps = []
    if not steps:
        raise CheckError(f"the run on {device} did not report a finite loss and a peak for every step")
    check.result.on_gpu |= device == "cuda"
    return steps


def python_or_skip(runner: Runner, step: str) -> Path | None:
    python = machine.python_with(REFERENCE_PACKAGES)
    if not python:
        runner.skip(step, "needs the packages of requirements/test.txt")
    return python


def run_pytest(runner: Runner, step: str, prepare: Callable[[Check], object], selection: list[str], proof: str) -> None:
    if not (python := python_or_skip(runner, step)):
        return
    with runner.check(step) as check:
        prepare(check)
        # Long tracebacks show the arguments of calls, the environment among them.
        output = check.run(
            [python, "-m", "pytest", "-q", "-rap", "--tb=short", "--color=no", *selection],
            {"DT_BUILD_DIR": str(runner.build)},
        )
        count_passes(check, set(re.findall(r"^PASSED (.+)", output, re.MULTILINE)), proof)


def models(runner: Runner) -> None:
    run_pytest(runner, "models", lambda _: runner.program("models_probe"), ["tests/models", "-k", "cuda"], "cuda")


def trainer(runner: Runner) -> None:
    # These tests leave the device to dt, which would take the CPU if CUDA did not work.
    def require_cuda(check: Check) -> None:
        train(runner, check, "cuda", f"--max_train_steps 1 {FEW_PICTURES}")

    run_pytest(runner, "trainer", require_cuda, ["tests/examples/test_demo.py"], "test_demo")


def demo(runner: Runner) -> None:
    with runner.check("demo") as check:
        steps = train(runner, check, "cuda", ranks=2)
        tenth = math.ceil(len(steps) / 10)
        first, last = (sum(step.loss for step in part) / tenth for part in (steps[:tenth], steps[-tenth:]))
        check.result.note = f"loss from {first:.3f} to {last:.3f} in {len(steps)} steps"
        if last >= first:
            raise CheckError(f"it learnt nothing: {check.result.note}")


def peaks(runner: Runner) -> None:
    for name, flags in PEAK_CASES.items():
        with runner.check(f"peaks, {name}") as check:
            # The last step, since the first one's peak includes the encoders'.
            sim, card = (
                train(runner, check, device, f"{PEAK_FLAGS} {FEW_PICTURES} {flags}")[-1] for device in ("sim", "cuda")
            )
            least, most = LEAST_PEAK_RATIO * sim.peak, MOST_PEAK_RATIO * sim.peak + PEAK_ALLOWANCE
            check.result.note = (
                f"{card.peak / MIB:.0f} MiB on the card, {sim.peak / MIB:.0f} simulated, "
                f"{least / MIB:.0f} to {most / MIB:.0f} allowed; loss {card.loss:.5f} and {sim.loss:.5f}; "
                f"{card.seconds:.3f} s a step on the card"
            )
            if not least <= card.peak <= most:
                raise CheckError(f"the peaks differ: {check.result.note}")
            if not math.isclose(card.loss, sim.loss, rel_tol=LOSS_TOLERANCE):
                raise CheckError(f"the losses differ: {check.result.note}")


def full_size(runner: Runner) -> None:
    """Fails if the card runs out of memory where the plan said that it would not."""
    if not (python := python_or_skip(runner, "full_size")):
        return
    with runner.check("full_size") as check:
        measure: Command = [python, "bench/fitting/measure.py", "full-size", "--device", "cuda", "--verbose"]
        check.result.output = check.run([*measure, "--scratch", runner.scratch], {"DT_BUILD_DIR": str(runner.build)})
        check.result.on_gpu = True


def bench(runner: Runner) -> None:
    """The rows of bench/run that train beside a peer. Its others measure the host and the simulator."""
    if not (python := python_or_skip(runner, "bench")):
        return
    for row in BENCH_ROWS:
        with runner.check(f"bench, {row}") as check:
            check.result.output = check.run(
                [python, "-m", "suite", row, "--device", "cuda", "--json", runner.scratch / f"bench-{row}.json"],
                {"DT_BUILD_DIR": str(runner.build), "PYTHONPATH": str(machine.ROOT / "bench")},
            )
            check.result.on_gpu = True


STEPS: dict[str, Callable[[Runner], None]] = {
    step.__name__: step for step in (build, comm, runtime, models, trainer, demo, peaks, full_size, bench)
}
