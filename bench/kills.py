"""Kills a run at seeded random moments and resumes it each time, and checks that nothing is lost or left.

The run saves after every step and keeps one checkpoint: most kills land in a save, with no older one to fall back on.
"""

import argparse
import contextlib
import ctypes
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from tiny_run import WEIGHTS, TinyRun, checkpoint_steps, metrics

PR_SET_CHILD_SUBREAPER = 36
RESUMING = {"checkpointing_steps": 1, "checkpoints_total_limit": 1, "resume_from_checkpoint": "latest"}


def require(holds: bool, failure: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {failure}")


def children(parent: int) -> list[int]:
    found: list[int] = []
    for listing in Path(f"/proc/{parent}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, listing.read_text().split())
    return found


def descendants(parent: int) -> list[int]:
    with contextlib.suppress(OSError):
        return [process for child in children(parent) for process in (child, *descendants(child))]
    return []


def kill(processes: list[int]) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, signal.SIGKILL)


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def none_left() -> bool:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0] != 0:
            pass
    return not descendants(os.getpid())


def strike(job: subprocess.Popen[bytes], ranks: int, source: random.Random) -> str:
    """Returns who was killed."""
    workers = children(job.pid) if ranks > 1 else [job.pid]
    victims = {"one rank": workers[source.randrange(ranks) :][:1], "all ranks": workers, "ranks and mpirun": []}
    who = source.choice(list(victims))
    kill(victims[who] or [job.pid, *workers])
    return who


def check_log(log: Path, newest: int) -> None:
    text = log.read_text()
    require("warning" not in text, f"a checkpoint was damaged or set aside:\n{text}")
    if resumed := re.search(r"Resumed from .*, after step (\d+)", text):
        require(int(resumed[1]) == newest, f"checkpoint-{newest} was there, but:\n{text}")
    require(newest == 0 or "from the beginning" not in text, f"the run started again:\n{text}")


def kill_once(
    tiny: TinyRun, output: Path, ranks: int, source: random.Random, early: bool, starts: list[float]
) -> list[str]:
    """Returns what kind of kill it was. `starts` gathers the seconds that runs took to their first checkpoint."""
    newest = max(checkpoint_steps(output), default=0)
    log = tiny.folder / "victim.log"
    job = tiny.start(output, log, ranks, max_train_steps=1_000_000, **RESUMING)

    def seconds_until(saves: int) -> float:
        start = time.monotonic()
        saved = wait_until(lambda: log.read_text().count("Saved") >= saves or job.poll() is not None, 600)
        require(saved, f"the run got nowhere:\n{log.read_text()}")
        return time.monotonic() - start

    # Anywhere in the start, or in a step and its save, however fast this machine is.
    if early:
        time.sleep(source.uniform(0, starts[-1]))
    else:
        starts.append(seconds_until(1))
        time.sleep(source.uniform(0, 1.5) * max(seconds_until(2), 0.05))
    require(job.poll() is None, f"the run ended by itself:\n{log.read_text()}")
    finished = max([newest, *checkpoint_steps(output)])
    kinds = [strike(job, ranks, source)]

    ended = wait_until(lambda: job.poll() is not None and none_left(), 30)
    require(ended, f"processes are left: {descendants(os.getpid())}")
    check_log(log, newest)
    finished = max([finished, *map(int, re.findall(r"Saved .*checkpoint-(\d+)\n", log.read_text()))])
    require(max(checkpoint_steps(output), default=0) >= finished, f"checkpoint-{finished} is lost")
    if "Saved" not in log.read_text():
        kinds.append("before the run's first checkpoint")
    elif any(output.glob(".checkpoint-*")):
        kinds.append("during a save")
    return kinds


def check_outcome(tiny: TinyRun, output: Path, ranks: int) -> int:
    """Lets the run end, and compares it with one that nobody killed. Returns its steps."""
    newest = max(checkpoint_steps(output), default=0)
    steps = newest + 2
    tiny.run(output, ranks, 0, max_train_steps=steps, **RESUMING)
    check_log(tiny.folder / "run.log", newest)
    require(checkpoint_steps(output) == [steps] and not any(output.glob(".*")), "debris is left")
    whole = tiny.folder / "whole"
    tiny.run(whole, ranks, max_train_steps=steps)
    columns = ("step", "loss", "lr", "grad_norm")
    require(metrics(output, *columns) == metrics(whole, *columns), "the metrics are not the uninterrupted run's")
    require((output / WEIGHTS).read_bytes() == (whole / WEIGHTS).read_bytes(), "the weights differ")
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--ranks", type=int, choices=(1, 2), default=2)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    # Orphans then become this process's children, where they can be seen, instead of init's.
    require(ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0, "cannot adopt orphans")
    source = random.Random(arguments.seed)
    tally: Counter[str] = Counter()
    starts: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        tiny = TinyRun(Path(folder))
        output = tiny.folder / "killed"
        try:
            for number in range(1, arguments.kills + 1):
                kinds = kill_once(tiny, output, arguments.ranks, source, number % 7 == 3, starts)
                tally.update(kinds)
                print(f"kill {number}: {', '.join(kinds)}; checkpoints {checkpoint_steps(output)}", flush=True)
            steps = check_outcome(tiny, output, arguments.ranks)
        finally:
            kill(descendants(os.getpid()))
    print(f"{arguments.kills} kills ({', '.join(f'{kind}: {count}' for kind, count in tally.items())}).")
    print(f"Nothing was lost or left, and the {steps} steps are the uninterrupted run's, bit for bit.")


if __name__ == "__main__":
    main()
