"""Runs a built program to its end, alone or under mpirun."""

import os
import subprocess


def on_ranks(count: int) -> list[str]:
    """The words that go before a program. One rank needs no mpirun."""
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", str(count)]
    return mpirun if count > 1 else []


def run_program(words, status=0, cwd=None, **variables) -> subprocess.CompletedProcess:
    """Insists on the exit `status`. Each process gets one thread, since ranks may outnumber the cores."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, env=environment, cwd=cwd, timeout=900, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done
