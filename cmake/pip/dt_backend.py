"""pip's build backend: scikit-build-core, pointed at the torch that the user has.

pip builds in isolation from the user's packages. With torch as a build requirement it would download a second one, and
dt would be compiled against that.
"""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist, prepare_metadata_for_build_wheel

__all__ = [
    "build_sdist",
    "build_wheel",
    "dynamic_metadata",
    "dynamic_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, str | list[str]]

ROOT = Path(__file__).parents[2]
NVCC_PACKAGES = ["nvidia-cuda-crt", "nvidia-cuda-nvcc", "nvidia-nvvm"]
# Imports nothing of the package, and overlooks the working folder.
QUESTION = """
import sys
sys.path = [folder for folder in sys.path if folder]
import importlib.util
found = importlib.util.find_spec(sys.argv[1])
print(*found.submodule_search_locations, sep="\\n")
"""


def find_package(name: str, python: str = sys.executable, *, isolated: bool = True) -> list[Path]:
    """A package's folder, or the folders of a namespace package."""
    # These two variables are all of pip's isolation.
    hidden = () if isolated else ("PYTHONPATH", "PYTHONNOUSERSITE")
    variables = {key: value for key, value in os.environ.items() if key not in hidden}
    try:
        output = subprocess.check_output([python, "-c", QUESTION, name], env=variables, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return []
    return [folder for line in output.splitlines() if (folder := Path(os.fsdecode(line))).is_dir()]


def find_torch() -> Path | None:
    if named := os.environ.get("DT_TORCH_DIR"):
        if not Path(named, "version.py").is_file():
            sys.exit(f"error: DT_TORCH_DIR is {named}, but a wheel needs the folder of Python's torch package.")
        return Path(named)
    # uv and `python -m build` run this in an environment of their own, so that only the active one tells.
    active = [f"{os.environ[name]}/bin/python" for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if os.environ.get(name)]
    for python, isolated in [(sys.executable, True), *((python, False) for python in [sys.executable, *active])]:
        for folder in find_package("torch", python, isolated=isolated):
            if (folder / "version.py").is_file():
                return folder
    return None


def search(pattern: str, file: Path) -> str:
    found = re.search(pattern, file.read_text(), re.MULTILINE)
    return found[1] if found else ""


def pinned(package: str, requirements: str) -> str:
    return search(f"^({package}==.*)", ROOT / "requirements" / requirements)


def torch_requirement(torch: Path | None) -> str:
    """Without a torch, the one that dt is tested with."""
    if torch is None:
        return pinned("torch", "build.txt")
    return "torch==" + search(r"^__version__ = '([^'+]+)", torch / "version.py")


def cuda_requirements(torch: Path | None) -> list[str]:
    """nvcc, and the headers that those of torch's CUDA runtime include. For CUDA 12 only the headers have a wheel."""
    if torch is None:
        return [pinned(package, "build.txt") for package in NVCC_PACKAGES]
    cuda = search(r"^cuda\b.* = '(\d+\.\d+)", torch / "version.py")
    if not cuda or any(torch.parent.glob("nvidia/*/bin/nvcc")):
        return []
    # nvcc takes the runtime's headers from beside itself, and pip would choose the newest.
    packages = ["nvidia-cuda-nvcc-cu12"] if cuda.startswith("12.") else [*NVCC_PACKAGES, "nvidia-cuda-runtime"]
    return [f"{package}=={cuda}.*" for package in packages]


def dynamic_metadata(settings: Mapping[str, Any], _project: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "version": search(r"^project\(dt VERSION (\S+)", ROOT / "CMakeLists.txt"),
        "dependencies": [*settings["dependencies"], torch_requirement(find_torch())],
    }


def dynamic_wheel(_settings: Mapping[str, Any]) -> dict[str, bool]:
    """A wheel that is built from an sdist may need another torch than the sdist names."""
    return {"dependencies": True}


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    torch = find_torch()
    return [
        *build.get_requires_for_build_wheel(config_settings),
        *([] if torch else [torch_requirement(None)]),
        *cuda_requirements(torch),
        pinned("pyarrow", "parquet.txt"),
    ]


def build_wheel(
    wheel_directory: str, config_settings: Settings | None = None, metadata_directory: str | None = None
) -> str:
    torch = find_torch()
    if torch is None:
        sys.exit(f"error: dt is built against torch, which {sys.executable} lacks. Run `pip install torch` first.")
    defines = {
        "DT_TORCH_DIR": [torch],
        "DT_PYARROW": find_package("pyarrow")[:1],
        "DT_CUDA_HEADERS": [package for folder in find_package("nvidia") for package in folder.iterdir()],
    }
    settings: Settings = {f"cmake.define.{name}": ";".join(map(str, paths)) for name, paths in defines.items()}
    # Ninja's own number of jobs takes no account of memory.
    jobs = subprocess.check_output(["bash", "-c", "source scripts/common.sh; job_count"], cwd=ROOT, text=True)
    os.environ["CMAKE_BUILD_PARALLEL_LEVEL"] = jobs.strip()
    return build.build_wheel(wheel_directory, settings | (config_settings or {}), metadata_directory)
