"""Fixtures for every Python test. They import torch only when a test asks for them."""

import functools
import os
from pathlib import Path

import pytest
from support.probe import Probe
from support.tiny_cache import copy_tiny_pipeline

# A mistaken path must fail at once, not be looked up as a model's name.
os.environ["HF_HUB_OFFLINE"] = "1"
# The tests' workers have a core each. A team of threads would spin at every operator for a member that is not running.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def no_default_config(tmp_path_factory):
    """dt_launch reads accelerate's default config, and the user's must not reach the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hf_home")))
        yield


@pytest.fixture(scope="session")
def programs() -> Path:
    """The folder of the built programs."""
    return Path(os.environ.get("DT_BUILD_DIR", Path(__file__).parents[1] / "build")).resolve() / "bin"


@pytest.fixture(scope="session")
def has_nvcc(programs) -> bool:
    """Whether the build has dt's own CUDA kernel."""
    return "\nDT_NVCC:INTERNAL=/" in (programs.parent / "CMakeCache.txt").read_text()


@pytest.fixture(scope="session")
def tiny(programs, tmp_path_factory):
    """Gives a family's tiny random pipeline, saved by diffusers. It is shared: copy it before changing it."""

    @functools.cache
    def pipeline(family) -> Path:
        return copy_tiny_pipeline(family, programs.parent / "tiny_models", tmp_path_factory.mktemp(f"tiny_{family}"))

    return pipeline


@pytest.fixture(scope="session")
def tiny_flux(tiny) -> Path:
    return tiny("flux")


@pytest.fixture(scope="session")
def tiny_sd1(tiny) -> Path:
    return tiny("sd1")


@pytest.fixture(scope="session")
def tiny_sd2(tiny) -> Path:
    return tiny("sd2")


@pytest.fixture(scope="session")
def tiny_sdxl(tiny) -> Path:
    return tiny("sdxl")


@pytest.fixture(scope="session")
def published() -> Path:
    """The published models' configs, weight indexes and vocabularies, laid out as docs/contributing.md says."""
    if not os.environ.get("DT_PUBLISHED_MODELS"):
        pytest.skip("DT_PUBLISHED_MODELS does not name a folder with the published configs and vocabularies")
    return Path(os.environ["DT_PUBLISHED_MODELS"]).resolve()


@pytest.fixture(scope="session")
def probe(programs):
    """Runs the models and the tokenizers."""
    process = Probe(programs / "models_probe")
    yield process
    process.close()


@pytest.fixture(scope="session", params=["sim", "cuda"])
def accelerator(request, programs):
    """A device's name, and a probe of its own: a process can have only one accelerator."""
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    process = Probe(programs / "models_probe")
    yield request.param, process
    process.close()
