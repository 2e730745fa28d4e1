"""Starts jobs, follows what they print, and finds their processes."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import pytest

BIN = Path(os.environ.get("DT_BUILD_DIR", Path(__file__).parents[2] / "build")).resolve() / "bin"
TRAINER = BIN / "faulty_trainer"
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
# Far beyond any limit of dt's, so that only a hang reaches it.
PATIENCE = 120


def eventually(condition, explain):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)


def require_namespaces(*command):
    """Skips the test unless `command` works in namespaces of its own."""
    try:
        done = subprocess.run(["unshare", "-Urnmu", *command], capture_output=True, text=True, check=False)
    except FileNotFoundError:
        pytest.skip("util-linux's unshare is missing")
    if done.returncode != 0:
        pytest.skip(f"namespaces cannot be used here: {done.stderr.strip()}")


class Job(contextlib.AbstractContextManager):
    """A command in a session of its own. A variable marks every process that descends from it."""

    def __init__(self, *command, **variables):
        self.mark = uuid.uuid4().hex
        self.log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        environment = os.environ | {"OMP_NUM_THREADS": "1", "JOB_MARK": self.mark} | variables
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=self.log,
            env=environment,
            start_new_session=True,
        )

    def __exit__(self, *_):
        self.signal_all(signal.SIGKILL)
        self.process.wait()
        self.log.close()

    @property
    def output(self):
        return Path(self.log.name).read_text()

    def lines(self, start):
        return [line.removeprefix(start) for line in self.output.splitlines() if line.startswith(start)]

    def processes(self):
        """The names of those that are alive, by their ids."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"JOB_MARK={self.mark}".encode() in (folder / "environ").read_bytes():
                    found[int(folder.name)] = (folder / "comm").read_text().strip()
        return found

    def signal_all(self, number):
        for process in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, number)

    def await_text(self, text, times=1):
        eventually(lambda: self.output.count(text) >= times or self.process.poll() is not None, lambda: self.output)
        assert self.output.count(text) >= times, self.output

    def finish(self):
        """Returns the exit status, once no process is left."""
        eventually(lambda: self.process.poll() is not None, lambda: self.output)
        eventually(lambda: not self.processes(), lambda: f"{self.processes()} outlive the job:\n{self.output}")
        return self.process.returncode
