"""Dry-runs an ordinary LoRA script for three large transformers, and takes each run to its end on the stand-in GPU.

It fails if one does not fit, if a dry run takes two minutes, or if a plan is more than 5% from what was reserved. With
--host_cost it compares the processor time of a step with plain accelerate's instead, on a GPU that holds everything.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runs import GIB, LAUNCHER

SCRIPT = Path(__file__).with_name("lora_script.py")
LIBRARIES = LAUNCHER.parents[1] / "cuda_stand_in"
ROWS = [("Qwen-Image", 8, 16), ("FLUX.2", 12, 32), ("Wan", 12, 32)]
STEPS = 4
TOLERANCE = 0.05
LONGEST_DRY_RUN = 120


def run(*command: object, **variables: str) -> str:
    environment = os.environ | {"DT_PYTHON": sys.executable, "OMP_NUM_THREADS": "1"} | variables
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise SystemExit(done.stdout + done.stderr)
    return done.stdout


def stand_in(gib: int, log: Path) -> dict[str, str]:
    log.unlink(missing_ok=True)
    return {
        "LD_PRELOAD": str(LIBRARIES / "libcuda.so.1"),
        "LD_LIBRARY_PATH": str(LIBRARIES),
        "CUDA_VISIBLE_DEVICES": "0",
        "CUDA_STAND_IN_LOG": str(log),
        "CUDA_STAND_IN_MEMORY_MIB": str(gib * 1024),
        "CUDA_STAND_IN_THIN_HOST": "1",
        "CUDA_STAND_IN_WORKSPACE_MIB": "4096",
    }


def fits_as_planned(name: str, device: int, host: int, scratch: Path) -> bool:
    words, log = ["--host_memory", f"{host}GiB", SCRIPT, name, scratch / name, STEPS], scratch / "cuda.log"
    start = time.perf_counter()
    plan = run(LAUNCHER, "--dry_run", "--card", "rtx-3060", "--device_memory", f"{device}GiB", *words)
    seconds = time.perf_counter() - start
    planned, on_host, disk, step = re.findall(r"training +(\S+) GiB +(\S+) GiB +(-|\S+ \S+) +(\S+)", plan)[0]
    run(LAUNCHER, "--device", "cuda", *words, **stand_in(device, log))
    events = [json.loads(line) for line in log.read_text().splitlines()]
    reserved = max(event.get("peak_device_bytes", 0) for event in events) / GIB
    difference = float(planned) / reserved - 1
    print(
        f"| {name} | {device} GiB | {host} GiB | {seconds:.0f} s | {planned} GiB | {reserved:.2f} GiB "
        f"| {difference:+.1%} | {on_host} GiB | {disk} | {step} s |",
        flush=True,
    )
    refused = any(event["event"] == "refused" for event in events)
    return abs(difference) <= TOLERANCE and seconds < LONGEST_DRY_RUN and not refused


def compare_host_cost(name: str, scratch: Path) -> None:
    resident = ["--offload_param_device", "none", "--offload_optimizer_device", "none"]
    times = []
    for launcher in ([sys.executable], [LAUNCHER, "--device", "cuda", *resident]):
        output = run(*launcher, SCRIPT, name, scratch / name, 14, **stand_in(80, scratch / "cuda.log"))
        times.append(statistics.median(map(float, re.findall(r"processor (\S+) s", output)[STEPS:])))
    print(f"| {name} | accelerate {times[0]:.3f} s | dt {times[1]:.3f} s | {times[1] / times[0]:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the rows whose name holds this text")
    parser.add_argument("--host_cost", action="store_true")
    arguments = parser.parse_args()
    rows = [row for row in ROWS if arguments.only in row[0]]
    if not rows:
        raise SystemExit(f"No row has {arguments.only!r} in its name.")
    with tempfile.TemporaryDirectory(dir=LAUNCHER.parents[1]) as folder:
        scratch = Path(folder)
        for name, _, _ in rows[:1] if arguments.host_cost else rows:
            run(sys.executable, SCRIPT, name, scratch / name, 0)
        if arguments.host_cost:
            compare_host_cost(rows[0][0], scratch)
            return
        print("| Model | GPU | Host | Dry run | Planned | Reserved | Difference | Host peak | Disk | Step |")
        verdicts = [fits_as_planned(*row, scratch) for row in rows]
    if not all(verdicts):
        raise SystemExit("A plan did not hold.")


if __name__ == "__main__":
    main()
