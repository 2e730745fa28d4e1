import os
import subprocess
import sys
from pathlib import Path

import pytest

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np"]
OFFLOADED = ["--zero_stage", 3, "--offload_optimizer_device", "cpu", "--offload_param_device", "cpu"]


def run(words, status=0, cwd=None, **variables):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "DT_PYTHON": sys.executable, **variables}
    done = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, env=environment, cwd=cwd, timeout=900, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture(scope="session")
def package(programs) -> Path:
    """The folder that holds dt_runtime."""
    folder = programs.parent / "python"
    if not (folder / "dt_runtime").exists():
        pytest.skip("this build has no Python package")
    return folder


@pytest.fixture(scope="session")
def python(package):
    """Runs the interpreter itself."""

    def start(*words, ranks=1, **options):
        command = [*([*MPIRUN, ranks] if ranks > 1 else []), sys.executable, *words]
        return run(command, **{"PYTHONPATH": str(package), **options})

    return start


@pytest.fixture(scope="session")
def dt_launch(programs, package):
    """Runs a script with stage 3 and both offloads."""

    def launch(*words, ranks=1, flags=OFFLOADED, **options):
        return run([*([*MPIRUN, ranks] if ranks > 1 else []), programs / "dt_launch", *flags, *words], **options)

    return launch


@pytest.fixture(scope="session")
def stand_in(programs):
    if not (programs.parent / "cuda_stand_in").is_dir():
        pytest.skip("this build has no CUDA stand-in, which needs a LibTorch with CUDA")
