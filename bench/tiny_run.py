"""Real training runs of dt_launch on the smallest model there is: the demo's."""

import json
import os
import random
import subprocess
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
LAUNCHER = Path(os.environ.get("DT_BUILD_DIR", ROOT / "build")).resolve() / "bin" / "dt_launch"
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np"]
WEIGHTS = "diffusion_pytorch_model.safetensors"
SIDE = 32
PAIRS = 5


class TinyRun:
    """Makes a data set in `folder`, and starts runs on it that share a cache."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        source = random.Random(0)
        rows = [{"image": f"{i}.png", "conditioning_image": f"edges-{i}.png", "text": "red"} for i in range(PAIRS)]
        for name in (row[column] for row in rows for column in ("image", "conditioning_image")):
            Image.frombytes("RGB", (SIDE, SIDE), source.randbytes(3 * SIDE * SIDE)).save(folder / name)
        (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def validation(self) -> dict[str, object]:
        return {
            "validation_prompt": "blue",
            "validation_image": self.folder / "edges-0.png",
            "validation_inference_steps": 2,
        }

    def command(self, output: Path, ranks: int = 1, **changes: object) -> list[object]:
        """For each rank. The global batch is 2 on one rank or two. A flag that is None is left out."""
        flags = {
            "pretrained_model_name_or_path": ROOT / "examples/train_controlnet/demo/base",
            "jsonl_for_train": self.folder / "pairs.jsonl",
            "cache_dir": self.folder / "cache",
            "output_dir": output,
            "resolution": SIDE,
            "max_sequence_length": 4,
            "num_double_layers": 1,
            "num_single_layers": 0,
            "train_batch_size": 2 // ranks,
            "learning_rate": 1e-3,
            "device": "cpu",
            "seed": 7,
            **changes,
        }
        command: list[object] = [LAUNCHER, "train_controlnet"]
        for name, value in flags.items():
            command += [] if value is None else [f"--{name}", value]
        return command

    def start(self, output: Path, log: Path, ranks: int = 1, **changes: object) -> subprocess.Popen[bytes]:
        command = [*([*MPIRUN, ranks] if ranks > 1 else []), *self.command(output, ranks, **changes)]
        # What a killed MPI cannot remove then goes with the folder.
        litter = ("TMPDIR", "OMPI_MCA_btl_vader_backing_directory", "OMPI_MCA_btl_sm_backing_directory")
        environment = {**os.environ, "OMP_NUM_THREADS": "1", **dict.fromkeys(litter, str(self.folder))}
        with log.open("wb") as file:
            return subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment
            )

    def run(self, output: Path, ranks: int = 1, status: int = 0, **changes: object) -> str:
        """Waits for the run, and returns what it printed."""
        log = self.folder / "run.log"
        process = self.start(output, log, ranks, **changes)
        try:
            process.wait(timeout=900)
        finally:
            process.kill()
        if process.returncode != status:
            raise AssertionError(f"status {process.returncode}, not {status}:\n{log.read_text()}")
        return log.read_text()


def metrics(output: Path, *names: str) -> list[tuple[float, ...]]:
    """Of the lines that are complete."""
    file = output / "metrics.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [tuple(json.loads(line)[name] for name in names) for line in lines]


def checkpoint_steps(output: Path) -> list[int]:
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in output.glob("checkpoint-*"))
