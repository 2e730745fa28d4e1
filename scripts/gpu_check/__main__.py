"""Tests dt on this machine's NVIDIA GPUs, and adds the results to a report to attach to a bug. See docs/gpu.md."""

import argparse
import math
import os
import signal
import sys
from pathlib import Path

import bundle
import machine
import unpack
from report import Report, Result, conclude
from runner import Runner
from steps import CHECKOUT_ONLY, PARTS, parts_named

CHECK_SECONDS = 3600
#: With unpacking before it, and the grace for its processes after it, a part then ends within 8 minutes.
BUNDLE_PART_SECONDS = 440


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/gpu-check",
        description=__doc__,
        epilog="For a machine that cannot build dt, see scripts/gpu-check bundle --help.",
        allow_abbrev=False,
    )
    names = ", ".join(PARTS)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"any of {names}, whole or up to the colon (all)")
    parser.add_argument("--report", type=Path, metavar="FILE", help="by default report.md in the build folder")
    parser.add_argument("--build_dir", type=Path, metavar="DIR", help="by default build-gpu in the project or bundle")
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"for each check ({CHECK_SECONDS}; in a bundle, {BUNDLE_PART_SECONDS} for all the checks of a part)",
    )
    parser.add_argument("--stand_in", action="store_true", help="rehearse on a stand-in GPU that computes nothing")
    arguments = parser.parse_intermixed_args()
    for step in arguments.steps:
        if not parts_named(step):
            parser.error(f"there is no step {step!r}. Choose from {names}; `bundle` must be the first word.")
    if arguments.timeout is not None and not 0 < arguments.timeout < math.inf:
        parser.error("--timeout must be a number of seconds above 0.")
    return arguments


def stand_in_variables(build: Path) -> dict[str, str]:
    folder = build / "cuda_stand_in"
    if not (folder / "libcuda.so.1").exists():
        raise machine.UnfitError(f"there is no stand-in GPU in {folder}; the step `build` makes it.")
    # The GPU is an H100 unless the user has described another, so that every budget is rehearsed.
    gpu = {"CUDA_STAND_IN_MEMORY_MIB": "81559", "CUDA_STAND_IN_CAPABILITY": "90"}
    return {name: os.environ.get(name, value) for name, value in gpu.items()} | {
        # LD_PRELOAD cannot hold a path with a space, so it names the library alone.
        "LD_PRELOAD": machine.in_front("LD_PRELOAD", "libcuda.so.1"),
        "LD_LIBRARY_PATH": machine.in_front("LD_LIBRARY_PATH", folder),
    }


def look_at_machine(runner: Runner, load_stand_in: bool) -> None:
    runner.variables = stand_in_variables(runner.build) if load_stand_in else {}
    runner.gpus = machine.visible_gpus(runner.variables)
    report = runner.report
    report.stand_in, report.machine = runner.stand_in, machine.describe(runner.gpus)
    report.subject = f"{machine.commit()} on {', '.join(gpu.name for gpu in runner.gpus)}"


def run_parts(runner: Runner, parts: list[str], load_stand_in: bool) -> None:
    report, builds = runner.report, "build" in parts and not machine.MANIFEST.exists()
    if not (builds and load_stand_in):  # The stand-in has to be built first.
        look_at_machine(runner, load_stand_in)
    if not builds:  # Earlier results would be of other programs.
        report.results = [result for result in report.earlier_results() if result.part not in parts]
    report.path.parent.mkdir(parents=True, exist_ok=True)
    report.write()
    for part in parts:
        try:
            runner.begin(part)
            PARTS[part](runner)
            if part == "build":  # It may have installed LibTorch.
                look_at_machine(runner, load_stand_in)
        except KeyboardInterrupt:
            if conclude([result for result in report.results if result.part == part], False)[0] != 1:
                report.results.append(Result(part, part, note="stopped between checks"))
            return
        finally:
            report.write()


def check(arguments: argparse.Namespace) -> int:
    bundled = machine.MANIFEST.exists()
    possible = [part for part in PARTS if not (bundled and part in CHECKOUT_ONLY)]
    asked = {part for step in arguments.steps for part in parts_named(step)} or set(possible)
    build = (arguments.build_dir or machine.ROOT / "build-gpu").resolve()
    report = Report((arguments.report or build / "report.md").resolve(), possible)
    part_seconds = BUNDLE_PART_SECONDS if bundled and not arguments.timeout else math.inf
    runner = Runner(report, build, arguments.timeout or CHECK_SECONDS, part_seconds)

    # Commands run in sessions of their own, which these signals would not reach.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        runner.scratch.mkdir(parents=True, exist_ok=True)
        if bundled:
            os.environ.update(unpack.unpack(build))
        run_parts(runner, [part for part in PARTS if part in asked], arguments.stand_in)
    except OSError as error:
        sys.exit(f"error: cannot write {error.filename}: {error.strerror}. Choose another --report or --build_dir.")
    status, conclusion = conclude([result for result in report.results if result.part in asked], report.stand_in)
    print(f"\n{conclusion}\nThe report: {report.path}")
    if report.not_run():
        print(f"Not run yet: {' '.join(report.not_run())}")
    return status


if __name__ == "__main__":
    try:
        sys.exit(bundle.main(sys.argv[2:]) if sys.argv[1:2] == ["bundle"] else check(parse_arguments()))
    except machine.UnfitError as error:
        sys.exit(f"error: {error}")
