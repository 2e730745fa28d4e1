import subprocess

import pytest
from fake_project import DRIVER, Project


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library], input=DRIVER, text=True, check=True)
    return library


@pytest.fixture
def project(tmp_path, driver):
    return Project(tmp_path / "a project", driver)
