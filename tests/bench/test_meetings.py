"""The row `meetings` counts and does not time, so its figures can be held to."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "bench"


def test_ranks_meet_once_in_a_micro_batch(programs, tmp_path):
    if not (programs.parent / "python/dt_runtime").exists():
        pytest.skip("this build has no Python package")
    flags = ["--scratch", tmp_path, "--json", tmp_path / "a.json"]
    variables = {**os.environ, "PYTHONPATH": str(BENCH), "DT_BUILD_DIR": str(programs.parent)}
    subprocess.run([sys.executable, "-m", "suite", "meetings", *flags], env=variables, check=True, timeout=600)
    figures = json.loads((tmp_path / "a.json").read_text())["rows"]["meetings"]
    assert {figure["name"]: figure["median"] for figure in figures if figure["met"] is not None} == {
        "a C++ program: in a micro-batch": 1,
        "the ControlNet trainer: in a micro-batch": 1,
        "a script: in a micro-batch": 1,
        # Whether its `.grad` is None depends on how the other ranks' backward ends.
        "a script with an unused parameter: in a micro-batch": 2,
    }
