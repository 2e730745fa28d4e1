"""CPack's archive, which is what `cmake --install` gives, unpacked far from where it was made."""

import collections
import math
import re
import shutil
import sys
from pathlib import Path

import pytest
from installed import ROOT, check_runs_a_script, check_trains_controlnet, make_environment, other_torch, run
from safetensors.numpy import load_file


@pytest.fixture(scope="module")
def prefix(programs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    run("cpack", "--config", programs.parent / "CPackConfig.cmake", "-B", folder)
    run("tar", "xf", *folder.glob("dt-*.tar.gz"), cwd=folder)
    return next(folder.glob("dt-*/")).rename(folder / "moved here")


@pytest.fixture(scope="module")
def torch(programs, tmp_path_factory):
    """The build's LibTorch under another path, as on another machine."""
    built = Path(re.search("DT_TORCH_ROOT:INTERNAL=(.*)", (programs.parent / "CMakeCache.txt").read_text())[1])
    folder = tmp_path_factory.mktemp("elsewhere")
    for source in (built, built.parent / "nvidia"):
        for libraries in [*source.glob("lib"), *source.glob("*/lib")]:
            shutil.copytree(libraries, folder / libraries.relative_to(built.parent), copy_function=link)
    for name in ("include", "share"):
        (folder / built.name / name).symlink_to(built / name)
    return folder / built.name


def link(source, target):
    Path(target).symlink_to(source)


def configure(source, build, *options, **expected):
    return run("cmake", "-G", "Ninja", "-S", source, "-B", build, *options, **expected)


def test_no_library_is_looked_for_where_the_build_had_it(prefix):
    binaries = [*prefix.glob("bin/*"), *prefix.glob("libexec/dt/dt_*"), *prefix.glob("lib/**/*.so")]
    assert set(re.findall(r"R(?:UN)?PATH.*\[(.+)\]", run("readelf", "--dynamic", *binaries))) == {"$ORIGIN/arrow"}
    assert [path for path in prefix.rglob("*") if not path.resolve().is_relative_to(prefix)] == []


def test_two_ranks_train_a_controlnet(prefix, torch, tmp_path):
    (tmp_path / "dt_launch").symlink_to(prefix / "bin/dt_launch")
    check_trains_controlnet(tmp_path / "dt_launch", tmp_path, DT_TORCH_DIR=torch)


def test_a_script_runs_in_the_active_environment(prefix, tmp_path):
    make_environment(python := tmp_path / "environment")
    places = {"package": prefix / "lib/dt/python/dt_runtime", "python": python, "programs": prefix / "libexec/dt"}
    check_runs_a_script(prefix / "bin/dt_launch", tmp_path, **places, VIRTUAL_ENV=python)


def test_the_environment_that_it_was_installed_into_beats_the_active_one(programs, tmp_path):
    make_environment(tmp_path)
    run("cmake", "--install", programs.parent, "--prefix", tmp_path)
    chosen = run(tmp_path / "bin/dt_launch", shutil.which("printenv"), "DT_PYTHON", VIRTUAL_ENV=sys.prefix)
    assert chosen == f"{tmp_path}/bin/python\n"


def test_the_launcher_takes_the_torch_of_the_active_environment(prefix, torch, tmp_path):
    (torch / "__init__.py").touch()
    (make_environment(tmp_path) / "a_first.pth").write_text(str(torch.parent))
    run(prefix / "bin/dt_launch", "--help", VIRTUAL_ENV=tmp_path, LD_DEBUG="libs", LD_DEBUG_OUTPUT=tmp_path / "log")
    assert any(f"calling init: {torch}/lib/libtorch_cpu.so" in log.read_text() for log in tmp_path.glob("log.*"))


@pytest.mark.parametrize("fault", ["holds no LibTorch", "is version 1.2.3", "lacks libtorch_cpu.so"])
def test_another_libtorch_is_refused_by_the_launcher_and_by_cmake(prefix, torch, tmp_path, fault):
    version = re.search(r'"(.*)"', (torch / "share/cmake/Torch/TorchConfigVersion.cmake").read_text())[1]
    other = tmp_path / "torch"
    if fault != "holds no LibTorch":
        other_torch(other, "1.2.3" if "1.2.3" in fault else version)
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DDT_TORCH_DIR={other}"]
    for message in (
        run(prefix / "bin/dt_launch", "--help", status=2, DT_TORCH_DIR=other),
        configure(ROOT / "examples/embed", tmp_path / "build", *options, status=1),
    ):
        assert f"needs LibTorch {version}, which it was built with, but {other} {fault}" in message


def test_the_headers_know_nothing_of_mpi_nccl_or_cuda(prefix, torch):
    headers = sorted(prefix.glob("include/dt/*.h"))
    assert [header.name for header in headers] == sorted(path.name for path in ROOT.glob("*/include/dt/*"))
    code = re.sub("//.*", "", "".join(header.read_text() for header in headers))
    assert re.findall(r"\bMPI_\w+|\bnccl\w+|\bcuda\w+|\bCU\w+", code) == []
    folders = [prefix / "include", torch / "include", torch / "include/torch/csrc/api/include"]
    included = run("c++", "-std=c++20", "-M", *(f"-I{folder}" for folder in folders), "-xc++", *headers)
    assert "ATen/core/Tensor.h" in included
    assert re.findall(r"\S*/(?:mpi|nccl|cuda|cuda_\w+)\.h|\S*/cuda/\S+", included) == []


def test_the_example_builds_against_it_and_learns(prefix, torch, tmp_path):
    source = shutil.copytree(ROOT / "examples/embed", tmp_path / "source")
    warnings = "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Wshadow -Werror"
    configure(source, tmp_path, f"-DCMAKE_PREFIX_PATH={prefix};{torch}/share/cmake/../..", warnings)
    commands = run("cmake", "--build", tmp_path, "--verbose")
    assert re.findall("mpi(?!l)|hwy|xxhash|fmt", commands.replace(str(tmp_path.parent), "")) == []

    flags = ["--num_processes=2", "--device=sim", "--zero_stage=3", "--gradient_accumulation_steps=2"]
    output = run(prefix / "bin/dt_launch", *flags, "./letters", ROOT / "LICENSE", cwd=tmp_path)
    losses = [float(line.split()[1]) for line in output.splitlines() if line.startswith("loss")]
    # No model that overlooks the letters before can get below the entropy of the single ones.
    counts = collections.Counter((ROOT / "LICENSE").read_bytes())
    entropy = -sum(count / counts.total() * math.log(count / counts.total()) for count in counts.values())
    assert len(losses) == 100
    assert sum(losses[-10:]) / 10 < 0.75 * entropy
    assert load_file(tmp_path / "letters.safetensors")["head.weight"].shape == (256, 64)


def test_the_library_finds_its_probe(prefix):
    if not (probe := prefix / "libexec/dt/dt_nccl_probe").exists():
        pytest.skip("this build has no CUDA")
    code = """import ctypes, sys, torch
function = ctypes.CDLL(sys.argv[1])._ZN2dt4comm4nccl10probe_pathEv
function.restype = ctypes.c_char_p
print(function().decode())"""
    assert run(sys.executable, "-c", code, prefix / "lib/libdt.so") == f"{probe}\n"


def test_add_subdirectory_gives_the_same_target(torch, tmp_path):
    """Only as far as the commands: they would compile all of dt again."""
    (tmp_path / "CMakeLists.txt").write_text(
        f"""cmake_minimum_required(VERSION 3.22)
        project(host CXX)
        add_subdirectory("{ROOT}" dt)
        add_subdirectory("{ROOT}/examples/embed" embed)"""
    )
    configure(tmp_path, tmp_path / "build", f"-DDT_TORCH_DIR={torch}", "-DDT_BUILD_PROGRAMS=OFF")
    commands = run("ninja", "-C", tmp_path / "build", "-t", "commands", "letters").splitlines()
    assert "dt/runtime/libdt.a" in commands[-1]
    assert f"{torch}/lib/libtorch_cpu.so" in commands[-1]
    (compilation,) = (command for command in commands if command.endswith("embed/main.cpp"))
    assert f"{ROOT}/runtime/include" in compilation
    assert "++20" in compilation


def test_the_manual_shows_the_example():
    program = (ROOT / "examples/embed/main.cpp").read_text()
    assert program[program.index("int main") :] in (ROOT / "docs/embedding.md").read_text()
    assert len(program.splitlines()) < 80
