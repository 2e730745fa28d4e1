"""The two things that transformers' Trainer does beside accelerate: it reads a DeepSpeed config, and loads state."""

import json
import os
import subprocess
import sys
import tempfile
import unittest.mock
from pathlib import Path
from typing import Any

import torch

from dt_runtime import _C
from dt_runtime._torch import session
from dt_runtime._torch.wrapping import Function, after_import, wrap


def _settings_of(config: Path) -> dict[str, str]:
    """Lets the launcher check the file, and returns the variables that it would export for a program."""
    # Without MPI's variables it takes itself for a job of its own.
    outside = {name: text for name, text in os.environ.items() if not name.startswith(("OMPI_", "PMI", "SLURM_"))}
    command = [
        os.environ["DT_LAUNCHER"],
        "--config_file",
        os.devnull,
        "--deepspeed_config_file",
        config,
        "/usr/bin/env",
        "-0",
    ]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=outside, check=False)
    if done.returncode != 0:
        raise _C.InputError(done.stderr.strip().removeprefix("error: "))
    if os.environ.get("RANK", "0") == "0":
        print(done.stderr, end="", file=sys.stderr)
    variables = dict(entry.split("=", 1) for entry in done.stdout.split("\0") if entry)
    return {name: text for name, text in variables.items() if name.startswith(("DT_", "ACCELERATE_"))}


def _read_arguments(original: Function, arguments: Any) -> None:
    """Makes `deepspeed=` mean what dt_launch's --deepspeed_config_file does."""
    given, arguments.deepspeed = arguments.deepspeed, None
    if given:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "deepspeed.json")
            if isinstance(given, dict) or str(given).startswith("{"):
                path.write_text(json.dumps(given) if isinstance(given, dict) else given)
            settings = _settings_of(path if path.exists() else Path(given))
        os.environ.update(settings)
        if running := session.current():
            if running.placement.trained_units:
                raise _C.InputError("training has begun, so a DeepSpeed config comes too late. Give it to dt_launch.")
            running.reconfigure(_C.Config.from_environment())
    original(arguments)


def _load_optimizer(original: Function, *args: Any, **kwargs: Any) -> Any:
    """On several ranks Trainer would load the whole state onto the device."""
    load: Function = torch.load
    with unittest.mock.patch("torch.load", lambda *given, **options: load(*given, **options | {"map_location": "cpu"})):
        return original(*args, **kwargs)


def install() -> None:
    after_import(
        "transformers.training_args", lambda module: wrap(module.TrainingArguments, "__post_init__", _read_arguments)
    )
    after_import(
        "transformers.trainer", lambda module: wrap(module.Trainer, "_load_optimizer_and_scheduler", _load_optimizer)
    )
