"""JSON Lines. The benchmarks reach this through reference_trainer.py, so it imports nothing of support/."""

import json
from pathlib import Path


def write_rows(path: Path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_rows(path: Path):
    return [json.loads(line) for line in path.read_text().splitlines()]
