"""Runs checks: each within its time, and none stopped by another's failure."""

import contextlib
import json
import math
import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import machine
from report import Report, Result, Verdict, excerpt

# For mpirun to end its ranks, which are outside its process group.
GRACE_SECONDS = 10

Command = Sequence[str | int | Path]


class CheckError(Exception):
    """Ends a check, and says why."""


class SkipError(Exception):
    """Ends a check that the machine has no room for, and says why."""


class StatusError(CheckError):
    """A command ended by itself, but not well."""

    def __init__(self, program: str, status: int, output: str) -> None:
        super().__init__(f"{program} ended with " + (f"status {status}" if status > 0 else f"signal {-status}"))
        self.status, self.output = status, output


def mpirun(ranks: int) -> Command:
    """One rank starts no MPI, so its checks hold even where mpirun fails."""
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", ranks] if ranks > 1 else []


def stop(process: subprocess.Popen[bytes], whole_group: bool) -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            if whole_group:
                os.killpg(process.pid, number)
            else:
                process.send_signal(number)
            process.wait(GRACE_SECONDS)


@dataclass
class Check:
    result: Result
    log: Path
    deadline: float
    variables: Mapping[str, str]

    def run(self, command: Command, variables: Mapping[str, str] | None = None, *, may_prompt: bool = False) -> str:
        """Returns what a command printed, or fails the check. One that may prompt keeps the terminal, for sudo."""
        words = list(map(str, command))
        settings = [f"{name}={value}" for name, value in (variables or {}).items()]
        with self.log.open("ab", buffering=0) as log:
            log.write(os.fsencode(f"$ {shlex.join(settings + words)}\n"))
            start = log.tell()
            process = subprocess.Popen(
                words,
                cwd=machine.ROOT,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **self.variables, **(variables or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=not may_prompt,
            )
        try:
            status = process.wait(self.deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            raise CheckError("ran out of time; --timeout gives it more") from None
        finally:
            if process.poll() is None:
                stop(process, whole_group=not may_prompt)
        output = self.log.read_bytes()[start:].decode(errors="replace")
        if status != 0:
            raise StatusError(Path(words[0]).name, status, output)
        return output


def check_refusals(log: Path) -> None:
    """The stand-in logs each call that a real GPU would have refused."""
    for event in map(json.loads, log.read_text().splitlines() if log.exists() else []):
        if event["event"] == "refused":
            raise CheckError(f"the stand-in refused a call: {json.dumps(event)}")


@dataclass
class Runner:
    report: Report
    build: Path
    check_seconds: float
    part_seconds: float
    gpus: list[machine.Gpu] = field(default_factory=list)
    #: For every command. They load the stand-in, if it was asked for.
    variables: dict[str, str] = field(default_factory=dict)
    part: str = ""
    part_deadline: float = math.inf

    @property
    def stand_in(self) -> bool:
        """The stand-in's kernels compute nothing, so no value may be judged on it."""
        return any(gpu.is_stand_in for gpu in self.gpus)

    def begin(self, part: str) -> None:
        self.part, self.part_deadline = part, time.monotonic() + self.part_seconds

    @property
    def scratch(self) -> Path:
        return self.build / "gpu-check"

    def program(self, name: str) -> Path:
        path = self.build / "bin" / name
        if not path.exists():
            raise CheckError(f"{name} has not been built; the step `build` does that")
        return path

    def skip(self, name: str, reason: str) -> None:
        self.report.results.append(Result(self.part, name, Verdict.SKIPPED, note=reason))
        print(f"{name}: skipped ({reason})", flush=True)

    @contextlib.contextmanager
    def check(self, name: str) -> Iterator[Check]:
        """The report is written beforehand, so that a run that is killed leaves one, which says where."""
        result = Result(self.part, name)
        self.report.results.append(result)
        self.report.write()
        print(f"{name}: ", end="", flush=True)
        log = self.scratch / (re.sub(r"\W+", "-", name) + ".log")
        log.write_bytes(b"")
        calls = log.with_suffix(".cuda.jsonl")
        calls.unlink(missing_ok=True)
        variables = {**self.variables, "CUDA_STAND_IN_LOG": str(calls)}
        start = time.monotonic()
        try:
            yield Check(result, log, min(start + self.check_seconds, self.part_deadline), variables)
            check_refusals(calls)
            result.verdict = Verdict.REHEARSED if self.stand_in and result.on_gpu else Verdict.PASSED
        except SkipError as error:
            result.verdict, result.note = Verdict.SKIPPED, str(error)
        except (CheckError, OSError) as error:
            result.verdict, result.note = Verdict.FAILED, str(error)
        finally:
            result.seconds = time.monotonic() - start
            print(f"{result.verdict} after {result.seconds:.0f} s" + (f" ({result.note})" if result.note else ""))
            if result.verdict in (Verdict.FAILED, Verdict.UNFINISHED):
                result.output = excerpt(log.read_text(errors="replace"))
                print(result.output, flush=True)
