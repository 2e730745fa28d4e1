"""The parts in their order, and those of them that need a checkout. A part is one check or more."""

import functools
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import machine
import speed
import suites
import training
from report import excerpt
from runner import Check, CheckError, Command, Runner

BENCH_ROWS = ["step", "offload", "wide", "controlnet", "start"]
REFERENCE_PACKAGES = ["pytest", "torch", "diffusers", "transformers", "accelerate", "sentencepiece", "PIL"]


def shell(check: Check, line: str, *arguments: str, may_prompt: bool = False) -> None:
    """Runs a line that uses the functions of scripts/common.sh."""
    check.run(["bash", "-c", f"source scripts/common.sh; {line}", "bash", *arguments], may_prompt=may_prompt)


def build(runner: Runner) -> None:
    """Nothing is installed unless it proves to be missing, so a machine with no network will do."""
    if machine.MANIFEST.exists():
        runner.skip("build", "a bundle is built already")
        return
    with runner.check("build") as check:
        if not machine.find_libtorch():
            shell(check, "install_system_packages; install_python_packages build", may_prompt=True)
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


def python_or_skip(runner: Runner, step: str) -> Path | None:
    if machine.MANIFEST.exists():
        runner.skip(step, "needs a checkout")
    elif runner.stand_in:
        runner.skip(step, "needs a GPU that computes")
    elif python := machine.python_with(REFERENCE_PACKAGES):
        return python
    else:
        runner.skip(step, "needs the packages of requirements/test.txt")
    return None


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
        suites.count_passes(check, set(re.findall(r"^PASSED (.+)", output, re.MULTILINE)), proof)


def models(runner: Runner) -> None:
    run_pytest(runner, "models", lambda _: runner.program("models_probe"), ["tests/models", "-k", "cuda"], "cuda")


def trainer(runner: Runner) -> None:
    # These tests leave the device to dt, which would take the CPU if CUDA did not work.
    def require_cuda(check: Check) -> None:
        training.train(runner, check, suites.alone(runner), "cuda", f"--max_train_steps 1 {training.FEW_IMAGES}")

    run_pytest(runner, "trainer", require_cuda, ["tests/examples/test_demo.py"], "test_demo")


def bench(runner: Runner) -> None:
    """The rows of bench/run that train beside a peer. Its others measure the host and the simulator."""
    if not (python := python_or_skip(runner, "bench")):
        return
    for row in BENCH_ROWS:
        with runner.check(f"bench, {row}") as check:
            output = check.run(
                [python, "-m", "suite", row, "--device", "cuda", "--json", runner.scratch / f"bench-{row}.json"],
                {"DT_BUILD_DIR": str(runner.build), "PYTHONPATH": str(machine.ROOT / "bench")},
            )
            check.result.on_gpu, check.result.output = True, excerpt(output)


def nccl(runner: Runner) -> None:
    layout = suites.pair_over_nccl(runner)
    with runner.check(f"nccl, collectives, {layout.name}") as check:
        suites.run_suite(runner, check, layout, "comm_cuda_test", "*/Nccl", "/Nccl")
    with runner.check(f"nccl, parity, {layout.name}") as check:
        output = suites.run_suite(runner, check, layout, "runtime_cuda_test", suites.PARITY_OVER_NCCL, "/accelerator_")
        layout.check_transport(output)
    training.learn(runner, f"nccl, training, {layout.name}", layout, f"--max_train_steps 100 {training.FEW_IMAGES}")


def demo(runner: Runner) -> None:
    training.learn(runner, "demo", suites.Layout("2 ranks", 2, runner.gpus))


#: The most valuable first. A step is all the parts whose names agree up to the colon.
PARTS: dict[str, Callable[[Runner], None]] = {
    "build": build,
    "parity": suites.parity,
    "update": suites.update,
    **{
        f"full_size:{name}": functools.partial(training.full_size, budget=gib) for name, gib in training.BUDGETS.items()
    },
    "nccl": nccl,
    **speed.PARTS,
    "peaks": training.peaks,
    "demo": demo,
    "comm": suites.comm,
    "runtime:alone": lambda runner: suites.runtime(runner, suites.alone(runner)),
    "runtime:shared": lambda runner: suites.runtime(runner, suites.shared(runner)),
    "runtime:apart": lambda runner: suites.runtime(runner, suites.apart(runner)),
    "models": models,
    "trainer": trainer,
    "bench": bench,
}
CHECKOUT_ONLY = ["build", "models", "trainer", "bench"]


def parts_named(word: str) -> list[str]:
    return [part for part in PARTS if word in (part, part.partition(":")[0])]
