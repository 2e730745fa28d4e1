"""Compares the start of a run on 5,000 pairs with one on 50,000: CPU time and peak memory up to the end of step 1."""

import argparse
import io
import json
import os
import random
import sys
import tempfile
from pathlib import Path

from PIL import Image
from tiny_run import TinyRun

SIDE = 16
SIZES = (5_000, 50_000)


def write_pairs(folder: Path, pairs: int, repeats: int) -> Path:
    source = random.Random(0)
    folder.mkdir()
    with (folder / "metadata.jsonl").open("w") as rows:
        for first in range(0, pairs, repeats):
            files = {"image": io.BytesIO(), "conditioning_image": io.BytesIO()}
            for file in files.values():
                Image.frombytes("RGB", (SIDE, SIDE), source.randbytes(3 * SIDE * SIDE)).save(file, "PNG")
            for i in range(first, min(pairs, first + repeats)):
                row = {column: f"{column}-{i}.png" for column in files}
                for column, file in files.items():
                    (folder / row[column]).write_bytes(file.getvalue())
                print(json.dumps({**row, "text": f"red {first}"}), file=rows)
    return folder / "metadata.jsonl"


def measure(runs: TinyRun, rows: Path, output: Path) -> tuple[float, float]:
    """CPU seconds and peak MiB."""
    log = runs.folder / "run.log"
    process = runs.start(output, log, jsonl_for_train=rows, resolution=SIDE, max_train_steps=1)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(log.read_text())
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=50, help="files with the same contents; 1 makes all differ")
    repeats = parser.parse_args().repeats
    figures: dict[str, list[tuple[float, float]]] = {"empty cache": [], "full cache": []}
    for pairs in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            runs = TinyRun(Path(scratch))
            rows = write_pairs(runs.folder / "data", pairs, repeats)
            for name, measured in figures.items():
                measured.append(measure(runs, rows, runs.folder / name))
                print(f"{pairs:6} pairs, {name:11}: {measured[-1][0]:5.1f} s, {measured[-1][1]:4.0f} MiB", flush=True)
    allowed = SIZES[1] / SIZES[0]
    growth = max(large / small for first, last in figures.values() for small, large in zip(first, last, strict=True))
    print(f"The largest growth is {growth:.1f} times, for {allowed:.0f} times the data.")
    sys.exit(growth > allowed)


if __name__ == "__main__":
    main()
