"""Programs that take turns on the same cores.

A contender runs until it is killed, and writes a line of JSON after each step. Between its turns all of its processes
are stopped, so that work which a step leaves to other threads is paid for in a later turn and disturbs nobody else's.
"""

import contextlib
import json
import math
import os
import re
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kills import children, descendants

from suite.figures import BenchError, Figure
from suite.setting import Command

ENDLESS = 1_000_000
POLL_SECONDS = 0.004
#: A turn takes as many steps as fill this, so that polling blurs it by under 1%.
LEAST_TURN_SECONDS = 0.5
#: DeepSpeed's first start compiles.
PATIENCE_SECONDS = 900
#: bf16 has 8 bits, and the contenders round in different places.
TOLERANCE = {"loss": 0.01, "grad_norm": 0.05}


class Contender:
    def __init__(
        self, name: str, command: Command, variables: Mapping[str, str], folder: Path, steps_file: Path | None = None
    ) -> None:
        """Steps are read from `steps_file`, or else from among what the program prints."""
        self.name = name
        self.steps: list[dict[str, Any]] = []
        #: For a step, in each round.
        self.seconds: list[float] = []
        self._command = list(map(str, command))
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self._log = self._folder / "log"
        self._steps_file = steps_file or self._log
        self._read_bytes = 0
        # What a killed MPI cannot remove then goes with the folder.
        litter = ("TMPDIR", "OMPI_MCA_btl_vader_backing_directory", "OMPI_MCA_btl_sm_backing_directory")
        self._variables = {**os.environ, **dict.fromkeys(litter, str(self._folder)), **variables}
        self._process: subprocess.Popen[bytes] | None = None

    def turn(self, steps: int = 1, least_seconds: float = 0) -> float:
        """Lets it run, from its start the first time. Returns the seconds for each step."""
        before, start = len(self.steps), time.monotonic()
        process = self._process or self._start()
        self._signal(signal.SIGCONT)
        while True:
            time.sleep(POLL_SECONDS)
            news, elapsed = self._read(), time.monotonic() - start
            if news and len(self.steps) >= before + steps and elapsed >= least_seconds:
                self._signal(signal.SIGSTOP)
                return (time.monotonic() - start) / (len(self.steps) - before)
            if process.poll() is not None or elapsed > PATIENCE_SECONDS:
                raise BenchError(f"{self.name} stopped after {len(self.steps)} steps:\n{self._log.read_text()[-4000:]}")

    @property
    def ranks(self) -> list[int]:
        """The processes that mpirun has started, or the one that runs without it."""
        if not self._process:
            return []
        return children(self._process.pid) if self._command[0] == "mpirun" else [self._process.pid]

    def peak_host_bytes(self) -> float:
        """Of the rank that grew most since it had its libraries loaded, without code and mapped files.

        Memory that ranks share counts in equal parts.
        """
        peaks = []
        for rank in self.ranks:
            text = "".join(Path(f"/proc/{rank}/{file}").read_text() for file in ("status", "smaps_rollup"))
            kib = {name: int(size) for name, size in re.findall(r"(\w+):\s+(\d+) kB", text)}
            peaks.append(1024 * (kib["VmHWM"] - kib["RssFile"] - kib["RssShmem"] + kib["Pss_Shmem"]))
        return max(peaks) - float(self.steps[0]["idle_bytes"])

    def end(self) -> None:
        if self._process:
            self._signal(signal.SIGKILL)
            self._process.wait()
            self._process = None

    def _start(self) -> subprocess.Popen[bytes]:
        with self._log.open("wb") as log:
            # In a group of its own: the kernel hangs up on a whole orphaned group in which a process is stopped.
            self._process = subprocess.Popen(
                self._command, env=self._variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )
        return self._process

    def _signal(self, number: signal.Signals) -> None:
        if self._process and self._process.returncode is None:
            # mpirun passes SIGCONT on with a message, and is idle anyway.
            spared = self._command[0] == "mpirun" and number != signal.SIGKILL
            for process in [*descendants(self._process.pid), *([] if spared else [self._process.pid])]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, number)

    def _read(self) -> bool:
        """Whether there are new steps."""
        if not self._steps_file.exists() or self._steps_file.stat().st_size == self._read_bytes:
            return False
        text = self._steps_file.read_bytes()[self._read_bytes :]
        whole = text[: text.rfind(b"\n") + 1]
        self._read_bytes += len(whole)
        try:
            news = [json.loads(line) for line in whole.splitlines() if line.startswith(b'{"')]
        except ValueError as error:
            raise BenchError(f"{self.name} reported a step that is no JSON:\n{whole!r}") from error
        self.steps += news
        return bool(news)


@contextlib.contextmanager
def running(contenders: Sequence[Contender]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for contender in contenders:
            stack.callback(contender.end)
        yield


def race(contenders: Sequence[Contender], rounds: int, warm_up: int = 2) -> None:
    for contender in contenders:
        contender.turn(warm_up)
    for number in range(rounds):
        for contender in reversed(contenders) if number % 2 else contenders:
            contender.seconds.append(contender.turn(least_seconds=LEAST_TURN_SECONDS))


def fastest(contenders: Sequence[Contender]) -> Contender:
    return min(contenders, key=lambda contender: statistics.median(contender.seconds))


def check_agreement(ours: Contender, others: Sequence[Contender], steps: int) -> list[Figure]:
    """Times may be compared only if all did the same training. Later steps than `steps` drift apart by rounding."""
    figures = []
    for name, tolerance in TOLERANCE.items():
        worst = 0.0
        for other in others:
            for number, (own, theirs) in enumerate(zip(ours.steps[:steps], other.steps, strict=False), 1):
                gap = abs((own[name] or math.nan) / (theirs[name] or math.nan) - 1)
                if not gap <= tolerance:
                    raise BenchError(
                        f"the {name} of step {number} is {own[name]} in {ours.name} and {theirs[name]} in "
                        f"{other.name}, so they did not do the same work."
                    )
                worst = max(worst, gap)
        figures.append(Figure(f"{name}: largest difference from a peer's", [100 * worst], "%"))
    return figures
