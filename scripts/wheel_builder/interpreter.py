"""Finds the Python that a wheel is for, and gives it the torch that the wheel is for."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from commands import ROOT, WheelError, output_of, run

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
        """Returns an entry of its torch's version.py, or an empty string."""
        text = Path(self.torch, "version.py").read_text() if self.torch else ""
        return next(iter(re.findall(rf"^{name}\b.* = '(.*)'", text, re.MULTILINE)), "")

    def has_torch(self, version: str) -> bool:
        return version in (found := self.of_torch("__version__"), found.partition("+")[0])


def interrogate(command: str | Path) -> Python | None:
    try:
        return Python(*json.loads(output_of(command, "-c", QUESTION).splitlines()[-1]))
    except (OSError, WheelError):
        return None


def find_python(wanted: str) -> Python:
    """`wanted` is a version, a command or a path."""
    if re.fullmatch(r"3\.\d+", wanted):
        found = map(interrogate, (f"python{wanted}", "python3", str(ROOT / ".venv/bin/python")))
        python = next((python for python in found if python and python.version == wanted), None)
    else:
        python = interrogate(wanted)
    if not python:
        raise WheelError(f"no Python {wanted} runs here. Install one, and put it in PATH or give --python its path.")
    if int(python.version.partition(".")[2]) < 11:
        raise WheelError(f"dt needs Python 3.11 or later, and {python.path} is {python.version}.")
    if not python.has_headers:
        raise WheelError(f"{python.path} has no Python.h. On Debian and Ubuntu, install python{python.version}-dev.")
    return python


def with_torch(python: Python, version: str, build: Path) -> Python:
    """Returns the interpreter itself if it has that torch, and otherwise an environment in the build folder."""
    if python.has_torch(version):
        return python
    environment = build / f"python{python.version}"
    run(python.path, "-m", "venv", environment)
    run(environment / "bin/python", "-m", "pip", "install", "--disable-pip-version-check", f"torch=={version}")
    return find_python(str(environment / "bin/python"))
