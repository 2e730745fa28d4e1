"""A real bundle and its wheel, packed from the tests' own build, and run in other folders."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pillow_heif
import pytest
from fake_project import MIB, ROOT
from PIL import Image

TORCH = importlib.metadata.version("torch")


def gpu_check(root, *words, status, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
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
    # Everything is built already, so pip is given a project that only installs it.
    scratch, output = tmp_path_factory.mktemp("build"), tmp_path_factory.mktemp("bundle")
    (scratch / "bin").symlink_to(programs)
    prebuilt = ["cmake.source-dir=tests/package/prebuilt", f"cmake.define.BUILD={build}", "build.targets=dt_package"]
    words = ["bundle", "--torch", TORCH, "--python", sys.executable, "--build_dir", scratch, "--output", output]
    gpu_check(ROOT, *words, *(f"-C{setting}" for setting in prebuilt), status=0)
    return output


def loaded_with_mpi(folder):
    """The libraries of the processes that loaded MPI, from the loader's logs."""
    logs = [log.read_text() for log in folder.glob("loaded.*")]
    paths = {path for log in logs if "libopen-pal" in log for path in re.findall("calling init: (.+)", log)}
    return {Path(path).resolve() for path in paths}


def of_the_system(libraries, own):
    """Those that neither came with dt or torch nor are on every machine."""
    basic = r"ld-linux.*|lib(c|m|mvec|z|dl|rt|pthread|util|resolv|stdc\+\+|gcc_s|nss_\w+|python.*)\.so.*"
    foreign = {path.name for path in libraries if own not in path.parents and "site-packages" not in path.parts}
    return {name for name in foreign if not re.fullmatch(basic, name)}


@pytest.fixture
def bundle(packed, tmp_path):
    yield shutil.copytree(packed, tmp_path / "moved")
    shutil.rmtree(tmp_path / "moved")


def test_two_ranks_rehearse_over_nccl_with_the_bundles_own_libraries(bundle, tmp_path):
    assert sum(file.stat().st_size for file in bundle.rglob("*")) <= 56 * MIB
    loader = {"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": str(tmp_path / "loaded")}
    gpu_check(bundle, "--stand_in", "nccl", "models", status=3, **loader)
    report = (bundle / "build-gpu/report.md").read_text()
    assert "No real GPU ran" in report
    assert report.count("one GPU as 2 hosts | rehearsed |") == 3
    assert "| models | skipped | 0 | needs a checkout |" in report

    loaded = loaded_with_mpi(tmp_path)
    assert bundle / "build-gpu/lib/libmpi.so.40" in loaded
    assert of_the_system(loaded, bundle) == set()


@pytest.fixture(scope="module")
def environment(packed, tmp_path_factory):
    """pip installs the wheel, and must find its MPI. The other packages are those of the tests."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "shared.pth").write_text("".join(f"{path}\n" for path in sys.path if path.endswith("-packages")))
    install = [folder / "bin/python", "-m", "pip", "install", "--no-index", "--find-links", packed / "wheels"]
    subprocess.run([*install, "dt-runtime"], check=True, capture_output=True)
    return folder


def launch_two_ranks(environment, folder, *words):
    """With nothing in PATH, there is neither an mpirun nor an ssh."""
    variables = {"PATH": "/bin-of-nothing", "HOME": folder, "LD_DEBUG": "files", "LD_DEBUG_OUTPUT": folder / "loaded"}
    command = [environment / "bin/dt_launch", "--num_processes=2", *words]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_wheel_trains_on_a_phones_photos_with_no_library_of_the_system(environment, tmp_path):
    pillow_heif.from_pillow(Image.effect_noise((32, 32), 64).convert("RGB")).save(tmp_path / "a.heic")
    row = json.dumps({"image": "a.heic", "conditioning_image": "a.heic", "text": "a red circle"})
    (tmp_path / "pairs.jsonl").write_text(f"{row}\n" * 2)
    flags = [
        f"--pretrained_model_name_or_path={ROOT}/examples/train_controlnet/demo/base",
        *("--jsonl_for_train=pairs.jsonl", "--output_dir=output", "--resolution=32", "--train_batch_size=1"),
        *("--max_train_steps=1", "--num_double_layers=1", "--num_single_layers=0"),
    ]
    launch_two_ranks(environment, tmp_path, "--device=cpu", "train_controlnet", *flags)
    assert json.loads((tmp_path / "output/metrics.jsonl").read_text())["grad_norm"] > 0
    loaded = loaded_with_mpi(tmp_path)
    assert {"vips-heif.so", "libmpi.so.40"} <= {path.name for path in loaded}
    assert of_the_system(loaded, environment) == set()
    assert [path for path in loaded if "cuda_stand_in" in path.parts] == []


def test_the_wheel_gives_a_script_simulated_gpus_and_leaves_it_its_signals_and_libraries(environment, tmp_path):
    (tmp_path / "ask.py").write_text(
        """import os, re, signal, torch, torch.distributed as dist
caught = int(re.search(r"SigCgt:\\s*(\\w+)", open("/proc/self/status").read())[1], 16)
gpus = torch.cuda.device_count()  # Until CUDA has started, torch asks NVML.
dist.init_process_group()
dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
told = [name for name in ("LD_LIBRARY_PATH", "VIPSHOME") if name in os.environ]
print(f"{gpus} {total.item()} {caught >> signal.SIGHUP - 1 & 1} {told}\\n", end="")
"""
    )
    assert launch_two_ranks(environment, tmp_path, "--device=sim", "ask.py").splitlines() == ["2 3 0 []"] * 2


def test_the_wheel_names_its_torch_and_carries_the_licences_of_its_libraries(environment):
    (info,) = environment.glob("lib/*/site-packages/dt_runtime-*.dist-info")
    assert f"+torch{TORCH.partition('+')[0]}" in info.name
    assert "libvips" in next(info.glob("licenses/libraries/libvips42*")).read_text()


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

    assert "no Python 3.99 runs here" in refusal(1, python="3.99")
    assert "a whole version" in refusal(1, torch="2.11")
    (tmp_path / "thesis.tex").touch()
    assert "something other than a bundle" in refusal(2)
    assert not (tmp_path / "build").exists()
