"""Drops each wait for the device in runtime/ and partition/, one at a time, and checks that a test then fails.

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
EXEMPT = {"runtime/job/trace_file.cpp", "runtime/plan/trial.cpp"}
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
# Compiling costs more than testing, so each unit is compiled once, and the environment says which wait it drops.
SWITCH = """#include <cstdlib>
static const int kDroppedWait = std::atoi(std::getenv("DROPPED_WAIT"));
"""
NO_WAIT = 0


@dataclass(frozen=True)
class Wait:
    number: int
    source: Path
    match: re.Match[str]

    @property
    def place(self) -> str:
        line = self.match.string.count("\n", 0, self.match.start()) + 1
        return f"{self.source.relative_to(ROOT)}:{line}"


@dataclass(frozen=True)
class Run:
    program: str
    tests: str
    two_ranks: bool = False


ENGINE = Run("runtime_test", "Training.AModel*:Training.AWriteGoes*:Simulated.Trimming*")
FP8 = Run("disk_test", "Conversions.*:Disk.Fp8Is*")
STATE = Run("state_test", "HostActivations.*:KeptProducts.*:LentGradients.*:StateArrays.*:Interop.*")
UPDATES = Run("state_test", "StreamedUpdate.*:UpdateInBackward.*-*InPieces")
DISK = Run("disk_test", "Disk.Frozen*:Disk.ASteady*:Disk.WritesReach*:Disk.TheTier*")
BROAD = Run("runtime_test", "Training.*:Engine.*:*/accelerator_stage3*fp32*")
RESUME = Run("checkpoint_test", "Resume.IsThe*:Resume.Changes*")
ENGINE_ON_TWO = replace(ENGINE, two_ranks=True)
# A wait's runs are those listed for its source, which are likeliest to see its race, and then all the others.
RUNS = [ENGINE, FP8, ENGINE_ON_TWO, STATE, UPDATES, BROAD, DISK, RESUME]
RUNS += [replace(run, two_ranks=True) for run in (BROAD, FP8, DISK, RESUME)]
LIKELIEST = {"disk_prefetcher.cpp": [DISK], "host_activations.cpp": [STATE], "pager_writes.cpp": [ENGINE_ON_TWO]}
LIKELIEST |= {"update_stream.cpp": [UPDATES], "host_state.cpp": [ENGINE, UPDATES]}


def switchable(source: Path, waits: list[Wait]) -> str:
    """A wait's subject is still evaluated, so that only the wait itself is gone."""
    text = source.read_text()
    for wait in reversed([wait for wait in waits if wait.source == source]):
        match = wait.match
        switch = f"(kDroppedWait == {wait.number} ? static_cast<void>({match['subject']}) : {match[0]})"
        text = text[: match.start()] + switch + text[match.end() :]
    return f'#line 1 "{source}"\n{text}'


def compile_switchable(waits: list[Wait], folder: Path) -> tuple[Path, ...]:
    """Compiles whole units, since each result must stand for a whole object of the library."""
    objects = []
    for index, unit in enumerate(read_units()):
        if any(wait.source in unit.sources for wait in waits):
            merged = folder / f"unit{index}.cpp"
            merged.write_text(SWITCH + "".join(switchable(source, waits) for source in unit.sources))
            objects.append(merged.with_suffix(".o"))
            compiler = unit.command[: unit.command.index("-o")]
            subprocess.run([*compiler, "-w", "-O0", "-c", merged, "-o", objects[-1]], cwd=BUILD, check=True)
    return tuple(objects)


@functools.cache
def link(name: str, objects: tuple[Path, ...]) -> Path:
    """Puts the changed objects ahead of the library that holds the real ones."""
    program = objects[0].with_name(name)
    listing = subprocess.check_output(["ninja", "-t", "commands", "-s", f"bin/{name}"], cwd=BUILD, text=True)
    words = [word for word in shlex.split(listing) if word not in {":", "&&"} and "--dependency-file" not in word]
    words[words.index("-o") + 1] = str(program)
    subprocess.run([words[0], *objects, *words[1:]], cwd=BUILD, check=True)
    return program


@functools.cache
def first_failure(run: Run, objects: tuple[Path, ...], dropped: int) -> str | None:
    """The test that was running when the run went wrong."""
    program = link(run.program, objects)
    # Over MPI the host waits for each collective, which would hide races. checkpoint_test has no stand-in.
    stand_in = [] if run.program == RESUME.program else ["--nccl_stand_in"]
    command: list[str | Path] = [*MPIRUN, program, *stand_in] if run.two_ranks else [program]
    command += [f"--gtest_filter={run.tests}", "--gtest_break_on_failure", "--gtest_color=no"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "DROPPED_WAIT": str(dropped)}
    done = subprocess.run(command, capture_output=True, errors="replace", env=environment, timeout=900, check=False)
    started: list[str] = re.findall(r"\[ RUN +\] (\S+)", done.stdout)
    if not started:
        sys.exit(f"error: {run.program} ran no test of {run.tests}:\n{done.stdout}{done.stderr}")
    return started[-1] if done.returncode != 0 else None


def catcher(wait: Wait, objects: tuple[Path, ...]) -> str | None:
    """The first test that fails without the wait, and passes with it."""
    for run in LIKELIEST.get(wait.source.name, []) + RUNS:
        if test := first_failure(run, objects, wait.number):
            if first_failure(replace(run, tests=test), objects, NO_WAIT):
                sys.exit(f"error: {test} fails with every wait in place. Mend that first.")
            return f"{run.program} {test}{', on two ranks' if run.two_ranks else ''}"
    return None


def find_waits() -> list[Wait]:
    paths = sorted(path for folder in ("partition", "runtime") for path in (ROOT / folder).rglob("*.cpp"))
    sources = [path for path in paths if str(path.relative_to(ROOT)) not in EXEMPT]
    found = [(source, match) for source in sources for match in WAIT.finditer(source.read_text())]
    return [Wait(number, source, match) for number, (source, match) in enumerate(found, NO_WAIT + 1)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help="keeps the waits whose place, as in runtime/paging/pager.cpp:63, contains it",
    )
    parts = parser.parse_args().parts
    waits = [wait for wait in find_waits() if not parts or any(part in wait.place for part in parts)]
    if not waits:
        parser.error("no wait is in such a place. Name a source or a folder of runtime/ or partition/.")
    caught = []
    with tempfile.TemporaryDirectory() as folder:
        objects = compile_switchable(waits, Path(folder))
        for wait in waits:
            test = catcher(wait, objects)
            caught.append(test is not None)
            print(wait.place.ljust(42) + (test or "NO TEST FAILS"), flush=True)
    print(f"A test fails for {sum(caught)} of {len(caught)} waits.")
    return 0 if all(caught) else 1


if __name__ == "__main__":
    sys.exit(main())
