"""Follows a run's memory, mappings, open files and threads through its steps, validations and checkpoints."""

import argparse
import contextlib
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tiny_run import TinyRun

PARTS = 10
# From the second tenth of the run to the last: the first holds the first validation and checkpoint.
ALLOWED_GROWTH = {"resident MiB": 4, "mappings": 16, "open files": 2, "threads": 1}


def measure(process: int) -> list[float]:
    """In the order of ALLOWED_GROWTH."""
    folder = Path(f"/proc/{process}")
    status = dict(re.findall(r"(\w+):\s+(\d+)", (folder / "status").read_text()))
    mappings = (folder / "maps").read_text().count("\n")
    return [int(status["VmRSS"]) / 1024, mappings, len(list((folder / "fd").iterdir())), int(status["Threads"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--validations", type=int, default=20, help="each follows a checkpoint")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    every = arguments.steps // arguments.validations
    parts: list[list[list[float]]] = [[] for _ in range(PARTS)]
    with tempfile.TemporaryDirectory() as folder:
        tiny = TinyRun(Path(folder))
        output, log = tiny.folder / "run", tiny.folder / "run.log"
        flags = {"max_train_steps": arguments.steps, "validation_steps": every, "checkpointing_steps": every}
        job = tiny.start(
            output, log, 1, checkpoints_total_limit=2, device=arguments.device, **flags, **tiny.validation()
        )
        try:
            while job.poll() is None:
                with contextlib.suppress(OSError, KeyError):  # It has not begun, or has just ended.
                    sample = measure(job.pid)
                    step = (output / "metrics.jsonl").read_bytes().count(b"\n")
                    if 0 < step < arguments.steps:
                        parts[step * PARTS // arguments.steps].append(sample)
                time.sleep(0.1)
        finally:
            job.kill()
        if job.returncode != 0 or not all(parts):
            sys.exit(f"The run failed, or was too short to follow:\n{log.read_text()}")
        print(f"Validations: {len(list((output / 'validation').iterdir()))}")

    medians = [[statistics.median(column) for column in zip(*part, strict=True)] for part in parts]
    print("up to step", *ALLOWED_GROWTH, sep="\t")
    for number, row in enumerate(medians, 1):
        print(number * arguments.steps // PARTS, *(f"{value:.1f}" for value in row), sep="\t")
    for (name, allowed), first, last in zip(ALLOWED_GROWTH.items(), medians[1], medians[-1], strict=True):
        if last - first > allowed:
            sys.exit(f"FAILED: {name} grew from {first:.1f} to {last:.1f}.")
    print("All is flat.")


if __name__ == "__main__":
    main()
