"""What all rows share: the programs, the device, and the packages that only the benchmark needs."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from suite import ROOT
from suite.figures import BenchError

BUILD = Path(os.environ.get("DT_BUILD_DIR", ROOT / "build")).resolve()
# Outside .venv, since accelerate and transformers change their ways wherever they can import DeepSpeed.
PACKAGES = BUILD / "bench/packages"
# Where LibTorch sees a GPU, it pins memory through CUDA even for the simulator.
NO_CARD = {"CUDA_VISIBLE_DEVICES": ""}

Command = Sequence[object]


def program(name: str) -> Path:
    path = BUILD / "bin" / name
    if not path.exists():
        raise BenchError(f"{path} has not been built. bench/run builds it, unless DT_BUILD_DIR is set.")
    return path


def peer(name: str) -> Command:
    return [sys.executable, "-m", f"suite.peers.{name}"]


def mpirun(ranks: int, bind: bool = True) -> Command:
    fits = bind and ranks <= len(os.sched_getaffinity(0))
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "core" if fits else "none", "-np", ranks]


def output_of(command: Command, variables: Mapping[str, str] | None = None) -> str:
    words = list(map(str, command))
    done = subprocess.run(
        words,
        env={**os.environ, **(variables or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != 0:
        raise BenchError(f"{' '.join(words)} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def install_packages() -> Path:
    """Touches no network if they are there already."""
    wanted, installed = ROOT / "requirements/bench.txt", PACKAGES / "bench.txt"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        print(f"Installing requirements/bench.txt into {PACKAGES}", flush=True)
        shutil.rmtree(PACKAGES, ignore_errors=True)
        output_of([sys.executable, "-m", "pip", "install", "--no-deps", "--target", PACKAGES, "--requirement", wanted])
        shutil.copy(wanted, installed)
    return PACKAGES


def deepspeed_variables(device: str) -> dict[str, str]:
    """DeepSpeed compiles its optimizers when it first uses them, and they are kept."""
    for lock in PACKAGES.glob("compiled/**/lock"):  # A compilation that was killed would be waited for for ever.
        lock.unlink()
    return {
        "PYTHONPATH": f"{ROOT / 'bench'}:{install_packages()}",
        "DS_ACCELERATOR": device,
        "TORCH_EXTENSIONS_DIR": str(PACKAGES / "compiled"),
        "TRITON_CACHE_DIR": str(PACKAGES / "triton"),
    }


@dataclass(frozen=True)
class Setting:
    scratch: Path
    device: str
    rounds: int
    peers: Sequence[str]
    #: Models so small that the figures mean nothing.
    tiny: bool

    @property
    def variables(self) -> dict[str, str]:
        return NO_CARD if self.device == "cpu" else {}
