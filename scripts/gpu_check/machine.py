"""What this machine has: its GPUs, its LibTorch, and the facts that a bug report needs."""

import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path(__file__).resolve().with_name("programs")
#: Only a bundle has this file. Its other files lie where a checkout has them.
MANIFEST = ROOT / "bundle.json"
VENV_PYTHON = ROOT / ".venv/bin/python"
#: The tests give a machine other memory with this variable.
MEMORY_INFO = Path(os.environ.get("DT_TEST_MEMINFO", "/proc/meminfo"))
# Only these are reported, since any other variable may hold a secret.
REPORTED_VARIABLES = re.compile(r"(CUDA|NCCL|CUBLAS|CUBLASLT)_.*|PYTORCH_(CUDA_)?ALLOC_CONF|OMP_NUM_THREADS")


class UnfitError(Exception):
    """The machine lacks something, and the message says how to get it."""


def ask(*command: str | Path, variables: Mapping[str, str] | None = None) -> tuple[bool, str]:
    """Whether a short command succeeded, and its output or its complaint."""
    try:
        done = subprocess.run(
            command,
            cwd=ROOT,
            env={**os.environ, **(variables or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=120,
            check=False,
        )
    except OSError as error:
        return False, f"{command[0]}: {error.strerror}"
    except subprocess.TimeoutExpired:
        return False, f"{command[0]} did not answer"
    succeeded = done.returncode == 0
    return succeeded, (done.stdout if succeeded else done.stdout + done.stderr).rstrip()


def in_front(variable: str, *entries: str | Path) -> str:
    """A search path of the environment, with these entries first."""
    return ":".join(filter(None, [*map(str, entries), os.environ.get(variable)]))


@dataclass
class Gpu:
    #: As CUDA_VISIBLE_DEVICES names it.
    label: str
    name: str
    memory: int

    @property
    def is_stand_in(self) -> bool:
        return self.name.startswith("dt stand-in")


def visible_gpus(variables: Mapping[str, str]) -> list[Gpu]:
    succeeded, answer = ask(sys.executable, PROGRAMS / "list_gpus.py", variables=variables)
    found = json.loads(answer.splitlines()[-1]) if succeeded else []
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not found:
        cause = "the driver lists none" if succeeded else answer
        cause += "" if chosen is None else f"; CUDA_VISIBLE_DEVICES is {chosen!r}"
        raise UnfitError(f"no NVIDIA GPU was found ({cause}). Without one, --stand_in rehearses the checks.")
    # CUDA ignores an entry that names no GPU, and all after it.
    labels = map(str, range(len(found))) if chosen is None else map(str.strip, chosen.split(","))
    return [Gpu(label, **gpu) for label, gpu in zip(labels, found, strict=False)]


def first_libtorch(candidates: list[Path]) -> Path | None:
    return next((folder.resolve() for folder in candidates if (folder / "lib/libtorch_cpu.so").exists()), None)


def find_libtorch() -> Path | None:
    """DT_TORCH_DIR, which CMake takes at its word, or the first that CMAKE_PREFIX_PATH, .venv or this Python has."""
    own = [Path(folder) / "torch" for folder in sys.path]
    if MANIFEST.exists():  # A bundle's programs and its Python package must load the same one.
        return first_libtorch(own)
    if named := os.environ.get("DT_TORCH_DIR"):
        return Path(ROOT, named).resolve()
    prefixes = [Path(prefix) for prefix in re.split("[:;]", os.environ.get("CMAKE_PREFIX_PATH", "")) if prefix]
    # torch.utils.cmake_prefix_path names <torch>/share/cmake.
    candidates = [folder for prefix in prefixes for folder in (prefix, prefix / "../..")]
    candidates += sorted(ROOT.glob(".venv/lib/python3*/site-packages/torch"))
    return first_libtorch([*candidates, *own])


def python_with(packages: list[str]) -> Path | None:
    """The Python of .venv or this one, whichever has all the packages."""
    program = "import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))"
    pythons = (VENV_PYTHON, Path(sys.executable))
    return next((python for python in pythons if ask(python, "-c", program, *packages)[0]), None)


def matching_lines(file: Path, pattern: str) -> list[str]:
    try:
        return re.findall(pattern, file.read_text(errors="replace"), re.MULTILINE)
    except OSError:
        return []


def describe_libtorch(torch: Path) -> str:
    """A wheel's CUDA libraries lie beside it, in folders named for their versions."""
    versions = matching_lines(torch / "version.py", r"^__version__ = '(.*)'")
    versions += matching_lines(torch / "build-version", r"^.+")
    wheels = sorted(path.stem for path in torch.parent.glob("nvidia_*.dist-info"))
    wheels = [wheel for wheel in wheels if re.search("cuda_runtime|cublas|cudnn|nccl", wheel)]
    return ", ".join([*versions, *wheels, f"in {torch}"])


def commit() -> str:
    if MANIFEST.exists():
        return "{commit}, in bundle {sha256:.8}".format_map(json.loads(MANIFEST.read_text()))
    return ask("git", "describe", "--always", "--dirty", "--abbrev=12")[1].partition("\n")[0]


def describe(gpus: list[Gpu]) -> str:
    def first_line(*command: str) -> str:
        return ask(*command)[1].partition("\n")[0]

    def first_match(file: str, pattern: str) -> str:
        return next(iter(matching_lines(Path(file), pattern)), "unknown")

    torch = find_libtorch()
    facts = {
        "commit": commit(),
        "cards": ", ".join(f"{gpu.name} ({gpu.memory >> 20} MiB)" for gpu in gpus),
        "LibTorch": describe_libtorch(torch) if torch else "none",
        "system": first_match("/etc/os-release", r'^PRETTY_NAME="(.*)"'),
        "kernel": f"{platform.release()} {platform.machine()}",
        "processor": first_match("/proc/cpuinfo", r"^model name\s*: (.*)"),
        "cores": len(os.sched_getaffinity(0)),
        "memory": first_match("/proc/meminfo", r"^MemTotal:\s*(.*)"),
        "locked memory": first_match("/proc/self/limits", r"^Max locked memory\s*(\S+)"),
        "huge pages": first_match("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(.*)\]"),
        "compiler": first_line(*(os.environ.get("CXX", "").split() or ["c++"]), "--version"),
        "CMake": first_line("cmake", "--version"),
        "MPI": first_line("mpirun", "--version"),
        "Python": platform.python_version(),
    }
    variables = [f"{name}={value}" for name, value in sorted(os.environ.items()) if REPORTED_VARIABLES.fullmatch(name)]
    columns = "index,name,driver_version,compute_cap,memory.total,memory.used,compute_mode"
    links = "pcie.link.gen.max,pcie.link.width.max"
    parts = [
        "\n".join(f"{name}: {value}" for name, value in facts.items()),
        "\n".join(variables),
    ]
    if not any(gpu.is_stand_in for gpu in gpus):
        parts.append(ask("nvidia-smi", f"--query-gpu={columns},{links}", "--format=csv")[1])
        parts.append(ask("nvidia-smi", "topo", "-m")[1].partition("Legend:")[0].rstrip())
    return "\n\n".join(filter(None, parts))
