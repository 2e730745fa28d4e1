"""The check of the direction of includes and imports, on small trees that keep or break one rule each."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.files import write_files

SCRIPT = Path(__file__).parents[2] / "scripts/check_layers.py"
SOUND = {
    "base/include/dt/errors.h": "",
    "launcher/main.cpp": '#include "examples/programs.h"\n#include "offload/backend.h"',
    "examples/a.cpp": '#include "dt/engine.h"\n#include "base/files.h"\n#include <fmt/format.h>',
    "runtime/plan/a.cpp": '#include "runtime/plan/trial.h"\n#include "runtime/engine_impl.h"',
    "simulator/a.cpp": "#include <dt/errors.h>",
    "python/p/__init__.py": "from p.a import x",
    "python/p/a.py": "from p import b",
    "python/p/b.py": "import os",
}


def check(folder, files):
    write_files(folder, SOUND | files)
    return subprocess.run([sys.executable, SCRIPT, folder], capture_output=True, text=True, check=False)


def test_a_sound_tree_passes(tmp_path):
    done = check(tmp_path, {})
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("source", "header"),
    [
        ("comm/a.cpp", '"offload/element.h"'),
        ("comm/nccl/a.h", '"../../offload/element.h"'),
        ("partition/a.h", "<dt/engine.h>"),
        ("simulator/a.cpp", '"comm/world.h"'),
        ("runtime/engine.cpp", '"runtime/plan/trial.h"'),
        ("launcher/help.cpp", '"examples/programs.h"'),
        ("examples/a.cpp", '"runtime/bucket.h"'),
        ("python/binding.cpp", '"simulator/simulator.h"'),
    ],
)
def test_a_forbidden_include_is_named(tmp_path, source, header):
    done = check(tmp_path, {source: f"\n#include {header}\n"})
    assert done.returncode == 1
    assert done.stdout.startswith(f"{source}:2: may not include {header[1:-1]}")


@pytest.mark.parametrize("line", ["from p.a import x", "from . import a", "import p.a"])
def test_an_import_cycle_is_named_even_inside_a_function(tmp_path, line):
    done = check(tmp_path, {"python/p/b.py": f"def late():\n    {line}\n"})
    assert done.returncode == 1
    assert "p.a -> p.b" in done.stdout
