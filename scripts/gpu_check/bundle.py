"""Builds dt for a named torch and Python, and packs it with all that the checks need on a machine with no network."""

import argparse
import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

import libraries
import machine
from machine import ROOT, UnfitError
from unpack import ARCHIVE

MOST_BYTES = 50 << 20
PROGRAMS = ["dt_launch", "dt_nccl_probe", "runtime_cuda_test", "comm_cuda_test"]
BUILT = [*(f"bin/{name}" for name in PROGRAMS), "python/dt_runtime", "cuda_stand_in"]
SOURCES = [
    "LICENSE",
    "docs/gpu.md",
    "scripts/gpu-check",
    "scripts/gpu_check",
    "bench/fitting",
    "examples/train_controlnet/demo/base/tokenizer",
    "examples/train_controlnet/demo/base/tokenizer_2",
]
# It does not import torch, which would take seconds.
QUESTION = """
import importlib.util, json, os, sys, sysconfig
torch = importlib.util.find_spec("torch")
headers = os.path.exists(sysconfig.get_path("include") + "/Python.h")
print(json.dumps([sys.executable, "%d.%d" % sys.version_info[:2], headers, torch and os.path.dirname(torch.origin)]))
"""


@dataclass
class Python:
    path: str
    version: str
    has_headers: bool
    torch: str | None

    def of_torch(self, name: str) -> str:
        """An entry of its torch's version.py, or nothing."""
        lines = machine.matching_lines(Path(self.torch, "version.py"), rf"^{name}\b.* = '(.*)'") if self.torch else []
        return next(iter(lines), "")

    def has_torch(self, version: str) -> bool:
        return version in (found := self.of_torch("__version__"), found.partition("+")[0])


def interrogate(command: str | Path) -> Python | None:
    succeeded, answer = machine.ask(command, "-c", QUESTION)
    return Python(*json.loads(answer.splitlines()[-1])) if succeeded else None


def find_python(wanted: str) -> Python:
    if re.fullmatch(r"3\.\d+", wanted):
        found = map(interrogate, (f"python{wanted}", "python3", str(machine.VENV_PYTHON)))
        python = next((python for python in found if python and python.version == wanted), None)
    else:
        python = interrogate(os.path.abspath(wanted) if "/" in wanted else wanted)
    if not python:
        raise UnfitError(f"no Python {wanted} runs here. Install one, and put it in PATH or give --python its path.")
    if int(python.version.partition(".")[2]) < 11:
        raise UnfitError(f"dt needs Python 3.11 or later, and {python.path} is {python.version}.")
    if not python.has_headers:
        raise UnfitError(f"{python.path} has no Python.h. On Debian and Ubuntu, install python{python.version}-dev.")
    return python


def run(*command: str | Path) -> None:
    if status := subprocess.run(command, cwd=ROOT, check=False).returncode:
        raise UnfitError(f"`{' '.join(map(str, command))}` ended with status {status}; its output is above.")


def with_torch(python: Python, version: str, build: Path) -> Python:
    """The interpreter itself if it has that torch, or else an environment in the build folder."""
    if not python.has_torch(version):
        run(python.path, "-m", "venv", build / "venv")
        run(build / "venv/bin/python", "-m", "pip", "install", "--disable-pip-version-check", f"torch=={version}")
        python = interrogate(build / "venv/bin/python") or python
    if not python.of_torch("cuda"):
        raise UnfitError(f"the torch of {python.path} has no CUDA. Give --python an interpreter whose torch has.")
    return python


def compile_programs(python: Python, build: Path) -> None:
    run("bash", "-c", "source scripts/common.sh; install_system_packages")
    cuda, headers = python.of_torch("cuda"), build / "cuda-headers"
    # The CUDA runtime's headers, which come with torch, include some that do not.
    if not any(any(folder.glob("nvidia/*/include/crt")) for folder in (Path(str(python.torch)).parent, headers)):
        package = "nvidia-cuda-nvcc-cu12" if cuda.startswith("12.") else "nvidia-cuda-crt"
        run(python.path, "-m", "pip", "install", "--no-deps", "--target", headers, f"{package}=={cuda}.*")
    options = {
        "DT_TORCH_DIR": python.torch,
        "DT_CUDA_HEADERS": ";".join(map(str, headers.glob("nvidia/*"))),
        "Python_EXECUTABLE": python.path,
        "CMAKE_SKIP_RPATH": "ON",  # This machine's folders mean nothing on the other.
    }
    run("cmake", "-G", "Ninja", "-S", ".", "-B", build, *(f"-D{name}={value}" for name, value in options.items()))
    line = 'source scripts/common.sh; cmake --build "$1" --parallel "$(job_count)" --target "${@:2}"'
    run("bash", "-c", line, "bash", build, *PROGRAMS, "dt_python", "dt_cuda_stand_in")


def copy(names: list[str], source: Path, target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if (source / name).is_dir():
            shutil.copytree(source / name, target / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(source / name, target / name)


def pack(build: Path, python: Python, output: Path) -> int:
    """Returns the bundle's size. An archive keeps the programs' links and modes, and ICU's 30 MiB of tables small."""
    with tempfile.TemporaryDirectory(dir=build) as scratch:
        programs, bundle = Path(scratch, "programs"), Path(scratch, "bundle")
        copy(BUILT, build, programs)
        run("strip", "--strip-unneeded", *libraries.binaries_in(programs))
        libraries.add_open_mpi(programs)
        libraries.add_needed(programs, Path(str(python.torch)))
        copy(SOURCES, ROOT, bundle)
        with tarfile.open(bundle / ARCHIVE, "w:xz", preset=1) as archive:
            archive.add(programs, ".")
        manifest = {
            "commit": machine.commit(),
            "torch": python.of_torch("__version__"),
            "python": python.version,
            "processor": platform.machine(),
            "glibc": libraries.least_glibc(programs),
            "sha256": hashlib.sha256((bundle / ARCHIVE).read_bytes()).hexdigest(),
        }
        (bundle / machine.MANIFEST.name).write_text(json.dumps(manifest, indent=1) + "\n")
        size = sum(file.stat().st_size for file in bundle.rglob("*"))
        if size > MOST_BYTES:
            raise UnfitError(f"the bundle would take {size / 2**20:.1f} MiB, and may take {MOST_BYTES >> 20}.")
        # What an earlier bundle's runs have left there, such as a report, stays.
        shutil.copytree(bundle, output, dirs_exist_ok=True)
    return size


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check bundle", description=__doc__, allow_abbrev=False)
    parser.add_argument("--torch", required=True, metavar="VERSION", help="the other machine's, as in 2.11.0")
    parser.add_argument(
        "--python",
        required=True,
        help="the other machine's version, as in 3.12, or the path of such an interpreter here. Unless that has the "
        "torch, pip installs it into the build folder",
    )
    parser.add_argument("--output", type=Path, metavar="DIR", help="by default dt-gpu-check in the build folder")
    parser.add_argument("--build_dir", type=Path, metavar="DIR", help="by default build-bundle-TORCH-PYTHON")
    arguments = parser.parse_args(words)
    if machine.MANIFEST.exists():
        parser.error("this is a bundle already. Make another in a checkout.")
    if not re.fullmatch(r"\d+\.\d+\.\d+\S*", arguments.torch):
        parser.error("--torch takes a whole version, as in 2.11.0.")
    python = find_python(arguments.python)
    build = (arguments.build_dir or ROOT / f"build-bundle-{arguments.torch}-{python.version}").resolve()
    output = (arguments.output or build / "dt-gpu-check").resolve()
    try:
        if output.exists() and any(output.iterdir()) and not (output / machine.MANIFEST.name).exists():
            parser.error(f"{output} holds something other than a bundle. Choose another --output.")
        libraries.open_mpi_folders()  # An MPI that cannot be packed is refused before the long build.
        python = with_torch(python, arguments.torch, build)
        compile_programs(python, build)
        size = pack(build, python, output)
    except OSError as error:
        raise UnfitError(f"cannot make the bundle: {error}") from None
    print(
        f"The bundle, of {size / 2**20:.1f} MiB: {output}\nCopy it to the other machine, and run its scripts/gpu-check."
    )
    return 0
