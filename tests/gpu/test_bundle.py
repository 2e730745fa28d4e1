"""A real bundle, packed from the tests' own build and rehearsed in another folder on the stand-in GPU."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fake_project import MIB, ROOT

TORCH = importlib.metadata.version("torch")


def gpu_check(root, *words, status, tools=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment["PATH"] = ":".join(map(str, filter(None, [tools, Path(sys.executable).parent, os.environ["PATH"]])))
    command = [root / "scripts/gpu-check", *words]
    done = subprocess.run(
        command, env=environment | variables, capture_output=True, text=True, timeout=900, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def packed(programs, tmp_path_factory):
    build = programs.parent
    if not (build / "cuda_stand_in").exists() or not (build / "python").exists():
        pytest.skip("this build has no stand-in GPU, or no Python package")
    if not re.search(r"\) 4\.", subprocess.check_output(["mpirun", "--version"], text=True)):
        pytest.skip("a bundle takes Open MPI 4")
    # Everything is built already, so CMake has nothing to do.
    tools = tmp_path_factory.mktemp("tools")
    (tools / "cmake").write_text("#!/bin/sh\n")
    (tools / "cmake").chmod(0o755)
    output = tmp_path_factory.mktemp("bundle")
    words = ["bundle", "--torch", TORCH, "--python", sys.executable, "--build_dir", build, "--output", output]
    gpu_check(ROOT, *words, status=0, tools=tools)
    return output


@pytest.fixture
def bundle(packed, tmp_path):
    yield shutil.copytree(packed, tmp_path / "moved")
    shutil.rmtree(tmp_path / "moved")


def test_two_ranks_rehearse_over_nccl_with_the_bundles_own_libraries(bundle, tmp_path):
    assert sum(file.stat().st_size for file in bundle.rglob("*")) <= 50 * MIB
    loader = {"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": str(tmp_path / "loaded")}
    gpu_check(bundle, "--stand_in", "nccl", "models", status=3, **loader)
    report = (bundle / "build-gpu/report.md").read_text()
    assert "No real GPU ran" in report
    assert report.count("one GPU as 2 hosts | rehearsed |") == 3
    assert "| models | skipped | 0 | needs a checkout |" in report

    logs = [log.read_text() for log in tmp_path.glob("loaded.*")]
    loaded = {Path(path) for log in logs if "libopen-pal" in log for path in re.findall("calling init: (.+)", log)}
    assert bundle / "build-gpu/lib/openmpi/mca_btl_vader.so" in loaded
    foreign = {path.name for path in loaded if bundle not in path.parents and "site-packages" not in path.parts}
    basic = r"ld-linux.*|lib(c|m|dl|rt|pthread|util|resolv|stdc\+\+|gcc_s|nss_\w+)\.so.*"
    assert {name for name in foreign if not re.fullmatch(basic, name)} == set()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"torch": "1.0.0"}, "torch 1.0.0, processor"),
        ({"python": "3.99"}, "is for python 3.99"),
        ({"glibc": "2.999"}, "needs glibc 2.999"),
        ({"sha256": "0"}, "is missing or damaged"),
    ],
)
def test_a_bundle_that_cannot_run_here_says_why(bundle, change, complaint):
    manifest = bundle / "bundle.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    assert complaint in gpu_check(bundle, "--stand_in", "parity", status=1)


def test_what_cannot_be_bundled_is_refused_before_the_build(tmp_path):
    def refusal(status, torch=TORCH, python=sys.executable):
        words = ["--torch", torch, "--python", python, "--output", tmp_path, "--build_dir", tmp_path / "build"]
        return gpu_check(ROOT, "bundle", *words, status=status)

    (tmp_path / "thesis.tex").touch()
    assert "no Python 3.99 runs here" in refusal(1, python="3.99")
    assert "a whole version" in refusal(2, torch="2.11")
    assert "something other than a bundle" in refusal(2)
    assert not (tmp_path / "build").exists()
