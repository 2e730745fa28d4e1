"""Drives a program that is built on probe.h."""

import json
import os
import subprocess
from pathlib import Path


class InputError(Exception):
    """A dt::InputError."""


class Probe:
    """One process for all requests, since loading LibTorch takes longer than any of them."""

    def __init__(self, program: Path):
        # Two threads, so that the parallel paths run. They sleep when they wait, since other tests need the cores.
        environment = os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
        self._process = subprocess.Popen(
            [program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8", env=environment
        )

    def __call__(self, command, **arguments):
        print(json.dumps({"command": command, **arguments}, default=str), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, f"the probe ended with status {self._process.wait()}"
        reply = json.loads(line)
        if "input_error" in reply:
            raise InputError(reply["input_error"])
        assert "failure" not in reply, reply["failure"]
        return reply["result"]

    def close(self):
        self._process.communicate()
        assert self._process.returncode == 0
