"""What this machine has: its cards, its LibTorch, and the facts that a bug report needs."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
VENV_PYTHON = ROOT / ".venv/bin/python"
# Only these are reported, since any other variable may hold a secret.
REPORTED_VARIABLES = re.compile(r"(CUDA|NCCL|CUBLAS|CUBLASLT)_.*|PYTORCH_(CUDA_)?ALLOC_CONF|OMP_NUM_THREADS")


def ask(*command: str | Path) -> tuple[bool, str]:
    """Whether a short command succeeded, and its output or its complaint."""
    try:
        done = subprocess.run(
            command, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=120, check=False
        )
    except OSError as error:
        return False, f"{command[0]}: {error.strerror}"
    except subprocess.TimeoutExpired:
        return False, f"{command[0]} did not answer"
    succeeded = done.returncode == 0
    return succeeded, (done.stdout if succeeded else done.stdout + done.stderr).rstrip()


class NoCardError(Exception):
    pass


def visible_cards() -> list[str]:
    """The cards that CUDA will see, each as CUDA_VISIBLE_DEVICES names it."""
    succeeded, listing = ask("nvidia-smi", "--query-gpu=index", "--format=csv,noheader")
    cards = listing.split()
    if not succeeded or not cards or not all(card.isdigit() for card in cards):
        raise NoCardError(listing or "nvidia-smi lists none")
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return cards
    visible = []
    for entry in map(str.strip, chosen.split(",")):
        # CUDA ignores an entry that names no card, and all after it.
        if entry not in cards and not entry.startswith(("GPU-", "MIG-")):
            break
        visible.append(entry)
    if not visible:
        raise NoCardError(f"CUDA_VISIBLE_DEVICES={chosen!r} hides them all")
    return visible


def find_libtorch() -> Path | None:
    """DT_TORCH_DIR, which CMake takes at its word, or the first that CMAKE_PREFIX_PATH, .venv or this Python has."""
    if named := os.environ.get("DT_TORCH_DIR"):
        return Path(ROOT, named).resolve()
    prefixes = [Path(prefix) for prefix in re.split("[:;]", os.environ.get("CMAKE_PREFIX_PATH", "")) if prefix]
    # torch.utils.cmake_prefix_path names <torch>/share/cmake.
    candidates = [folder for prefix in prefixes for folder in (prefix, prefix / "../..")]
    candidates += sorted(ROOT.glob(".venv/lib/python3*/site-packages/torch"))
    candidates += [Path(folder) / "torch" for folder in sys.path]
    return next((folder.resolve() for folder in candidates if (folder / "lib/libtorch_cpu.so").exists()), None)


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


def describe() -> str:
    def first_line(*command: str) -> str:
        return ask(*command)[1].partition("\n")[0]

    def first_match(file: str, pattern: str) -> str:
        return next(iter(matching_lines(Path(file), pattern)), "unknown")

    torch = find_libtorch()
    facts = {
        "commit": first_line("git", "describe", "--always", "--dirty", "--abbrev=12"),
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
        ask("nvidia-smi", f"--query-gpu={columns},{links}", "--format=csv")[1],
        ask("nvidia-smi", "topo", "-m")[1].partition("Legend:")[0].rstrip(),
    ]
    return "\n\n".join(filter(None, parts))
