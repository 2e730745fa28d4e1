"""Runs a trainer of dt_launch as a user does, and reads what it leaves."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np"]


@dataclass
class Run:
    stdout: str
    stderr: str
    output: Path

    def metric(self, name):
        return [json.loads(line)[name] for line in (self.output / "metrics.jsonl").read_text().splitlines()]

    def picture(self, step, name):
        return np.asarray(Image.open(self.output / "validation" / f"step-{step}" / f"{name}.png")).astype(int)


def run_words(words, output: Path | None, status=0, cwd=None, **variables) -> Run:
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, env=environment, cwd=cwd, timeout=900, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    return Run(done.stdout, done.stderr, output)


def launch(program: Path, output: Path | None, flags: dict, ranks=1, status=0, trainer="train_controlnet") -> Run:
    """A flag's value is True for a switch, a list for several words, or None to leave the flag out."""
    command = [*([*MPIRUN, ranks] if ranks > 1 else []), program, trainer]
    for name, value in {"output_dir": output, **flags}.items():
        if value is not None:
            command += [f"--{name}", *([] if value is True else value if isinstance(value, list) else [value])]
    return run_words(command, output, status)


def random_picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def write_rows(path: Path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_rows(path: Path):
    return [json.loads(line) for line in path.read_text().splitlines()]
