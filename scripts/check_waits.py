"""Deletes each wait for the device in runtime/, one at a time, and checks that a test then fails.

Run it with .venv/bin/python after scripts/test. It changes neither the sources nor build/. An argument keeps only the
waits whose place, as in "pager.cpp:61", contains it.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
WAIT = re.compile(r"\.hold\([^;]+\)(?=;)|\.await\(\)|\.synchronize\(\)")
# Its wait lines the ranks' timelines up, and protects no memory.
EXEMPT = {"trace_file.cpp"}
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", "2"]
# The tests that can see a race, quickest first.
TESTS = "--gtest_filter=Training.*:Engine.*:Simulated.T*:SeveralRanks.One*:*/accelerator_stage3*fp32*"


@dataclass
class Wait:
    source: Path
    line: int
    without: str

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}"


def find_waits() -> list[Wait]:
    waits = []
    for source in sorted((ROOT / "runtime").rglob("*.cpp")):
        text = source.read_text()
        for match in [] if source.name in EXEMPT else WAIT.finditer(text):
            # The object is still evaluated, so that only the wait itself is gone.
            without = f"{text[: match.start()]}, void(){text[match.end() :]}"
            waits.append(Wait(source, text.count("\n", 0, match.start()) + 1, without))
    return waits


def build_without(wait: Wait, folder: Path) -> Path:
    """Links runtime_test with a changed object ahead of the library that holds the real one."""
    source, changed, program = folder / wait.source.name, folder / "changed.o", folder / "runtime_test"
    source.write_text(wait.without)
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    command = shlex.split(next(entry["command"] for entry in entries if Path(entry["file"]) == wait.source))
    subprocess.run([*command[: command.index("-o")], "-w", "-O0", "-c", source, "-o", changed], cwd=BUILD, check=True)

    listing = subprocess.check_output(["ninja", "-t", "commands", "-s", "bin/runtime_test"], cwd=BUILD, text=True)
    link = [word for word in shlex.split(listing) if word not in {":", "&&"} and "--dependency-file" not in word]
    link[link.index("-o") + 1] = str(program)
    subprocess.run([link[0], changed, *link[1:]], cwd=BUILD, check=True)
    return program


def first_failure(program: Path) -> str | None:
    """The test that was running when a run went wrong."""
    flags = [TESTS, "--gtest_break_on_failure", "--gtest_color=no"]
    for command in ([str(program), *flags], [*MPIRUN, str(program), "--nccl_stand_in", *flags]):
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900, check=False)
        if done.returncode != 0:
            started: list[str] = re.findall(r"\[ RUN +\] (\S+)", done.stdout)
            if not started:
                sys.exit(f"error: {program} did not start:\n{done.stdout}{done.stderr}")
            return started[-1]
    return None


def main() -> int:
    if failure := first_failure(BUILD / "bin" / "runtime_test"):
        sys.exit(f"error: {failure} fails with every wait in place.")
    waits = [wait for wait in find_waits() if len(sys.argv) == 1 or any(part in str(wait) for part in sys.argv[1:])]
    caught = 0
    for wait in waits:
        with tempfile.TemporaryDirectory() as folder:
            failure = first_failure(build_without(wait, Path(folder)))
        caught += failure is not None
        print(f"{wait!s:<22}{failure or 'NO TEST FAILS'}", flush=True)
    print(f"{caught} of {len(waits)} deletions make a test fail.")
    return 0 if waits and caught == len(waits) else 1


if __name__ == "__main__":
    sys.exit(main())
