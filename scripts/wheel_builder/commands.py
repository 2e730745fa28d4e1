"""Runs the tools that make a wheel."""

import shlex
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class WheelError(Exception):
    """The wheel cannot be made, and the message says why."""


def run(*command: str | Path) -> None:
    if status := subprocess.run(command, check=False).returncode:
        raise WheelError(f"`{shlex.join(map(str, command))}` ended with status {status}; its output is above.")


def output_of(*command: str | Path) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False)
    if done.returncode != 0:
        raise WheelError(f"{command[0]} ended with status {done.returncode}: {done.stderr.strip()}")
    return done.stdout
