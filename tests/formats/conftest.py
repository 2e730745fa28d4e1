import pytest
from support.local_hub import LocalHub
from support.probe import Probe


@pytest.fixture(scope="session")
def formats_process(programs):
    process = Probe(programs / "formats_probe")
    yield process
    process.close()


@pytest.fixture
def formats(formats_process, tmp_path):
    """The probe, with an empty Hub cache, and with no way to a real host."""
    variables = {
        "HF_HUB_OFFLINE": "1",
        "HF_ENDPOINT": "",
        "HF_TOKEN": "",
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HOME": str(tmp_path / "home"),
        "WANDB_MODE": "offline",
        "WANDB_API_KEY": "",
        "WANDB_DIR": "",
        "WANDB_ERROR_REPORTING": "false",
        "DT_PYTHON": "",
        "DT_SERVICE_TIMEOUT": "600",
        "VIRTUAL_ENV": "",
        "no_proxy": "127.0.0.1",
    }
    (tmp_path / "home").mkdir()
    formats_process("environment", variables=variables)
    return formats_process


@pytest.fixture
def hub(formats):
    """A Hub on this machine, which the probe then speaks to. wandb is pointed at it too, to keep it from its own."""
    with LocalHub() as server:
        formats(
            "environment",
            variables={"HF_ENDPOINT": server.address, "HF_HUB_OFFLINE": "", "WANDB_BASE_URL": server.address},
        )
        yield server
