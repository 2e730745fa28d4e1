"""Runs a trainer of dt_launch as a user does, and reads what it leaves."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from rows import read_rows
from support.processes import on_ranks, run_program


@dataclass
class Run:
    stdout: str
    stderr: str
    output: Path

    def metric(self, name):
        return [row[name] for row in read_rows(self.output / "metrics.jsonl")]

    def image(self, step, name):
        return np.asarray(Image.open(self.output / "validation" / f"step-{step}" / f"{name}.png")).astype(int)


def run_words(words, output: Path | None, status=0, cwd=None, **variables) -> Run:
    done = run_program(words, status, cwd, **variables)
    return Run(done.stdout, done.stderr, output)


def launch(program: Path, output: Path | None, flags: dict, ranks=1, status=0, trainer="train_controlnet") -> Run:
    """A flag's value is True for a switch, a list for several words, or None to leave the flag out."""
    command = [*on_ranks(ranks), program, trainer]
    for name, value in {"output_dir": output, **flags}.items():
        if value is not None:
            command += [f"--{name}", *([] if value is True else value if isinstance(value, list) else [value])]
    return run_words(command, output, status)
