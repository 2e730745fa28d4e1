"""pip, with its build isolation, in an environment that has torch. It fetches the build's own requirements."""

import email
import importlib.metadata
import zipfile
from types import SimpleNamespace

import pytest
from installed import ROOT, check_runs_a_script, check_trains_controlnet, make_environment, other_torch, run


@pytest.fixture(scope="module")
def user(programs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    packages = make_environment(folder / "environment")
    pip = [folder / "environment/bin/python", "-m", "pip", "--disable-pip-version-check"]
    settings = {
        "cmake.source-dir": "tests/package/prebuilt",
        "cmake.define.BUILD": programs.parent,
        "build-dir": folder / "build",
    }
    options = [f"--config-settings={name}={value}" for name, value in settings.items()]
    run(*pip, "wheel", "--no-deps", *options, ROOT, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    run(*pip, "install", "--no-index", wheel)
    return SimpleNamespace(prefix=folder / "environment", packages=packages, pip=pip, wheel=wheel)


def test_it_asks_for_the_users_torch_and_holds_only_its_own_files(user):
    with zipfile.ZipFile(user.wheel) as wheel:
        tops = {name.split("/")[0] for name in wheel.namelist()}
        (info,) = tops - {"dt_runtime", "_dt_launch.py"}
        needs = email.message_from_bytes(wheel.read(f"{info}/METADATA")).get_all("Requires-Dist")
        assert "dt_runtime/py.typed" in wheel.namelist()
    assert f"torch=={importlib.metadata.version('torch').split('+')[0]}" in needs
    assert any(need.startswith("accelerate") for need in needs)


def test_two_ranks_train_a_controlnet(user, tmp_path):
    check_trains_controlnet(user.prefix / "bin/dt_launch", tmp_path)


def test_a_script_runs_in_the_environment_though_it_is_not_active(user, tmp_path):
    package = user.packages / "dt_runtime"
    places = {"package": package, "python": user.prefix, "programs": package / "libexec/dt"}
    check_runs_a_script(user.prefix / "bin/dt_launch", tmp_path, **places)


def test_the_launcher_notices_that_torch_has_changed(user, tmp_path):
    torch = other_torch(tmp_path / "torch", "1.2.3")
    assert f"{torch} is version 1.2.3" in run(user.prefix / "bin/dt_launch", "--help", status=2, PYTHONPATH=tmp_path)


def test_missing_system_packages_are_named_together(tmp_path):
    options = [f"-B{tmp_path}", "-DCMAKE_DISABLE_FIND_PACKAGE_fmt=ON"]
    message = run("cmake", ROOT, *options, status=1, PKG_CONFIG_LIBDIR=tmp_path, PKG_CONFIG_PATH="")
    named = message.split("sudo apt-get install ")[1].split(" Elsewhere")[0].split()
    assert {"libfmt-dev", "libhwy-dev", "libyaml-cpp-dev"} <= set(named)
    assert set(named) < set((ROOT / "requirements/apt.txt").read_text().splitlines())
