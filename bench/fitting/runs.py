"""The command lines that are planned, and what a run of one took."""

import json
import os
import struct
import subprocess
import time
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipelines import ROOT

GIB = 1 << 30
LAUNCHER = Path(os.environ.get("DT_BUILD_DIR", ROOT / "build")) / "bin/dt_launch"

Flags = dict[str, object]


def write_picture(file: Path, seed: int) -> None:
    """A PNG of coloured stripes, 512 pixels square. It is written without Pillow, which a GPU node may lack."""

    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    ramp = bytes(place * (2 * seed + 1) % 256 for place in range(6 * 512))
    rows = b"".join(b"\0" + ramp[3 * row : 3 * (row + 512)] for row in range(512))
    header = b"IHDR" + struct.pack(">IIBBBBB", 512, 512, 8, 2, 0, 0, 0)
    file.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, b"IDAT" + zlib.compress(rows), b"IEND"))))


def write_data(folder: Path) -> Path:
    """Eight pairs with their list in `folder`, and eight images alone in `folder/instance`."""
    (folder / "instance").mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(8):
        write_picture(folder / f"instance/{number}.png", number)
        write_picture(folder / f"{number}.png", 8 + number)
        rows.append({"image": f"instance/{number}.png", "conditioning_image": f"{number}.png", "text": "a red circle"})
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def flux_controlnet(model: Path, data: Path) -> Flags:
    """The run that needs over 80 GB in diffusers: four double blocks, and ten validation images."""
    return {
        "program": "train_controlnet_flux.py",
        "pretrained_model_name_or_path": model,
        "jsonl_for_train": data / "metadata.jsonl",
        "mixed_precision": "bf16",
        "resolution": 512,
        "learning_rate": 1e-5,
        "max_train_steps": 15000,
        "train_batch_size": 1,
        "gradient_accumulation_steps": 4,
        "num_double_layers": 4,
        "num_single_layers": 0,
        "validation_prompt": "a red circle",
        "validation_image": [data / f"{number % 8}.png" for number in range(10)],
        "seed": 42,
    }


def dreambooth(model: Path, data: Path, precision: str, resolution: int) -> Flags:
    return {
        "program": "train_dreambooth",
        "pretrained_model_name_or_path": model,
        "instance_data_dir": data / "instance",
        "instance_prompt": "a red circle",
        "validation_prompt": "a blue circle",
        "mixed_precision": precision,
        "resolution": resolution,
        "train_batch_size": 1,
        "max_train_steps": 800,
        "seed": 42,
    }


@dataclass
class Outcome:
    plan: dict[str, Any]
    steps: list[dict[str, Any]]
    seconds: float
    #: Of the process and its rehearsals.
    cpu_seconds: float
    #: The kernel's figure for the process, in which a simulated GPU's memory counts too.
    resident_bytes: int
    output: str


def arguments_of(flags: Flags, folder: Path) -> list[str]:
    """A flag's value is True for a switch, a list for several words, or None to leave the flag out."""
    words = [flags["program"], "--output_dir", folder, "--report_to", "none"]
    for name, value in flags.items():
        if name != "program" and value is not None:
            words += [f"--{name}", *([] if value is True else value if isinstance(value, list) else [value])]
    return list(map(str, words))


def launch(flags: Flags, folder: Path, variables: dict[str, str] | None = None) -> Outcome:
    command = [str(LAUNCHER), *arguments_of(flags, folder)]
    start = time.monotonic()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=os.environ | (variables or {})
    ) as run:
        output = run.stdout.read() if run.stdout else ""
        _, status, usage = os.wait4(run.pid, 0)
    if status != 0:
        raise SystemExit(f"dt_launch ended with status {os.waitstatus_to_exitcode(status)}:\n{output}")
    metrics = folder / "metrics.jsonl"
    steps = [json.loads(line) for line in metrics.read_text().splitlines()] if metrics.exists() else []
    plan = json.loads((folder / "plan.json").read_text())
    return Outcome(
        plan, steps, time.monotonic() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, output
    )
