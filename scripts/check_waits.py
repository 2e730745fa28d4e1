"""Drops each wait for the device in runtime/, one at a time, and checks that a test then fails.

Run it with .venv/bin/python after scripts/test. It changes neither the sources nor build/.
"""

import argparse
import functools
import os
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from compile_commands import BUILD, ROOT, read_units

WAIT = re.compile(r"(?P<subject>\w(?:[^\s,]|, )*)\.(?:hold\([^;]+\)(?=;)|await\(\)|synchronize\(\))")
# Their waits line timelines up and read the modelled clock. They protect no memory.
EXEMPT = {"runtime/trace_file.cpp", "runtime/plan/trial.cpp"}
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
# Compiling costs more than testing, so a source is compiled once, and the environment says which line's wait it drops.
SWITCH = """#include <cstdlib>
static const int kDroppedLine = std::atoi(std::getenv("DROPPED_LINE"));
#line 1
"""


@dataclass(frozen=True)
class Run:
    program: str
    tests: str
    two_ranks: bool = False


ENGINE = Run("runtime_test", "Training.*:Engine.*:Simulated.T*:SeveralRanks.One*:*/accelerator_stage3*fp32*")
STATE = Run("state_test", "HostActivations.*:StateArrays.*")
DISK = Run("disk_test", "Disk.Frozen*:Disk.ASteady*:Disk.WritesReach*:Disk.TheTier*")
RESUME = Run("checkpoint_test", "Resume.IsThe*:Resume.Changes*")
ENGINE_ON_TWO, DISK_ON_TWO, RESUME_ON_TWO = (replace(run, two_ranks=True) for run in (ENGINE, DISK, RESUME))
# The runs that can see a source's races, likeliest first. The first entry that its path starts with counts.
RUNS = {
    "runtime/checkpoint/": [RESUME, RESUME_ON_TWO],
    "runtime/stager.cpp": [DISK, DISK_ON_TWO],
    "runtime/state/host_activations.cpp": [STATE],
    "runtime/": [ENGINE, STATE, DISK, RESUME, ENGINE_ON_TWO, RESUME_ON_TWO],
}


def line_of(wait: re.Match[str]) -> int:
    return wait.string.count("\n", 0, wait.start()) + 1


def switchable(wait: re.Match[str]) -> str:
    """The subject is still evaluated, so that only the wait itself is gone."""
    return f"(kDroppedLine == {line_of(wait)} ? static_cast<void>({wait['subject']}) : {wait[0]})"


def compile_switchable(source: Path, folder: Path) -> Path:
    """Compiles the source's whole unit, since the result must stand for a whole object of the library."""
    copy, merged, result = folder / source.name, folder / "switchable.cpp", folder / "switchable.o"
    copy.write_text(SWITCH + WAIT.sub(switchable, source.read_text()))
    unit = next(unit for unit in read_units() if source in unit.sources)
    merged.write_text("".join(f'#include "{copy if path == source else path}"\n' for path in unit.sources))
    compiler = unit.command[: unit.command.index("-o")]
    subprocess.run([*compiler, "-w", "-O0", "-c", merged, "-o", result], cwd=BUILD, check=True)
    return result


@functools.cache
def link(name: str, changed: Path) -> Path:
    """Puts the changed object ahead of the library that holds the real one."""
    program = changed.with_name(name)
    listing = subprocess.check_output(["ninja", "-t", "commands", "-s", f"bin/{name}"], cwd=BUILD, text=True)
    words = [word for word in shlex.split(listing) if word not in {":", "&&"} and "--dependency-file" not in word]
    words[words.index("-o") + 1] = str(program)
    subprocess.run([words[0], changed, *words[1:]], cwd=BUILD, check=True)
    return program


@functools.cache
def first_failure(run: Run, changed: Path, dropped_line: int) -> str | None:
    """The test that was running when the run went wrong."""
    program = link(run.program, changed)
    # Over MPI the host waits for each collective, which would hide races. checkpoint_test has no stand-in.
    stand_in = [] if run.program == RESUME.program else ["--nccl_stand_in"]
    command: list[str | Path] = [*MPIRUN, program, *stand_in] if run.two_ranks else [program]
    command += [f"--gtest_filter={run.tests}", "--gtest_break_on_failure", "--gtest_color=no"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "DROPPED_LINE": str(dropped_line)}
    done = subprocess.run(command, capture_output=True, errors="replace", env=environment, timeout=900, check=False)
    started: list[str] = re.findall(r"\[ RUN +\] (\S+)", done.stdout)
    if not started:
        sys.exit(f"error: {run.program} ran no test of {run.tests}:\n{done.stdout}{done.stderr}")
    return started[-1] if done.returncode != 0 else None


def catcher(runs: list[Run], changed: Path, line: int) -> str | None:
    """The first test that fails without the wait on that line, and passes with it."""
    for run in runs:
        if test := first_failure(run, changed, line):
            if first_failure(replace(run, tests=test), changed, 0):
                sys.exit(f"error: {test} fails with every wait in place. Mend that first.")
            return f"{run.program} {test}{', on two ranks' if run.two_ranks else ''}"
    return None


def find_waits(parts: list[str]) -> dict[str, list[int]]:
    """The lines, by their source's path in the project."""
    waits: dict[str, list[int]] = {}
    for source in sorted((ROOT / "runtime").rglob("*.cpp")):
        name = str(source.relative_to(ROOT))
        for line in [] if name in EXEMPT else map(line_of, WAIT.finditer(source.read_text())):
            if not parts or any(part in f"{name}:{line}" for part in parts):
                waits.setdefault(name, []).append(line)
    return waits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help="keeps the waits whose place, as in runtime/pager.cpp:63, contains it"
    )
    waits = find_waits(parser.parse_args().parts)
    if not waits:
        parser.error("no wait is in such a place. Name a source or a folder of runtime/.")
    caught = []
    for name, lines in waits.items():
        runs = next(runs for start, runs in RUNS.items() if name.startswith(start))
        with tempfile.TemporaryDirectory() as folder:
            changed = compile_switchable(ROOT / name, Path(folder))
            for line in lines:
                test = catcher(runs, changed, line)
                caught.append(test is not None)
                print(f"{name}:{line}".ljust(42) + (test or "NO TEST FAILS"), flush=True)
    print(f"A test fails for {sum(caught)} of {len(caught)} waits.")
    return 0 if all(caught) else 1


if __name__ == "__main__":
    sys.exit(main())
